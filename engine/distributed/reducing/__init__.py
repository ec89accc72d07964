"""Send gradients between data-parallel processes while backward runs.

``schedule`` packs the weights into buckets, ``packer`` fills those, ``exchange`` sends them, and ``reduction`` walks
through them. ``reducer`` drives that from backward: for ``all_reduce`` here, and for ``sharding`` beside it.
"""
