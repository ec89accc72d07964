"""ZeRO's second stage: every process has all the weights, and only its share of the gradients and optimizer state.

``partition`` decides who owns which elements, and ``shards`` leaves the optimizer with those. ``schedule`` packs the
weights into buckets, which ``exchange`` sends. ``reducer`` drives them from backward.
"""
