"""Choose together, for every storage of a step, whether it stays, is transferred or is recomputed, and when it returns.

A gap is a stretch between two uses of a storage, which it can spend away from the device.

- ``replays`` finds what a replay of a storage runs and reads.
- ``layout`` holds the chosen gaps, and the memory, copies and replays that follow from them.
- ``backlog`` says how much of that the link has under way at each operator, and how much idle time it has left.
- ``descent`` lowers the peak level by level, always by the gap that buys the most for its time.
- ``queued`` and ``serial`` turn a layout into a plan's actions, for a GPU and for the CPU.
"""
