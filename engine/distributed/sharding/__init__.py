"""ZeRO's second stage: every process has all the weights, and only its share of the gradients and optimizer state.

``partition`` decides who owns which elements, and ``shards`` leaves the optimizer with those. ``reducer`` sends each
gradient to its owners and the new weights back, in buckets that ``share`` fills and empties.
"""
