"""Run a model's operators within a budget, by taking tensors' memory away and bringing it back on first use.

Start at ``runtime.py``, then ``interceptor.py`` and ``executor.py``. The words of this folder:

- A *value* is the record of one ``UntypedStorage`` in the *ledger* (``residency/ledger.py``), which counts bytes and
  decides what is evicted.
- A value is *resident* while its bytes are on the device, and *absent* otherwise. A *locked* one cannot be evicted.
- To *spill* is to move the bytes to a *slot* on the *slow tier*: host memory for a GPU, or a file.
- A *recipe* is the recorded operator call that made a value. To *replay* it is to recompute the value.
- An operator's *workspace* is the memory that its kernel allocates and frees by itself.
- The runtime *watches* when it intercepts each operator, and is *bypassed* when everything fits and it intercepts
  none. It *pauses* for its own work on tensors.
"""
