"""Hold a job to its budget: trace its passes, plan them, follow the plans, and refuse what cannot fit.

Start at ``controller.py``. Beside the words that ``runtime/__init__.py`` explains:

- The *floor* is the memory that the process takes without the job's tensors: Python, libraries, a CUDA context.
- The *ceiling* is the budget less a safety margin, and the *room* is what that leaves for tensors above the floor.
- A *share* is a budget such as ``50%``: a fraction of the tensors' peak in plain training.
- A pass runs *by shapes* when its large operators return fake tensors, of the right shape and with no memory. That
  shows what a pass needs though it does not fit.
- A *refusal* is a ``BudgetTooSmall``, which names a budget that would work.
"""
