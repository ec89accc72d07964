"""Choose together, for every storage of a step, whether it stays, is transferred or is recomputed, and when it returns.

A gap is a stretch between two uses of a storage, which it can spend away from the device.

- ``replays`` finds what a replay of a storage runs and reads.
- ``layout`` holds the chosen gaps, and the memory, copies and replays that follow from them.
- ``backlog`` says how much of that the link has under way at each operator, and how much idle time it has left.
- ``moves`` is the table of the gaps, with what each would cost.
- ``descent`` lowers the peak level by level, by the gaps that buy the most for their time, and keeps the copies
  within the RAM.
- ``queued`` and ``serial`` turn a layout into a plan's actions, with copies beside the kernels or between them.
"""
