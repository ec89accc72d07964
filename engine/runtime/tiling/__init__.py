"""Run row-wise operators on a few rows at a time, so that their large intermediate results never exist in full.

The usual case is a language model's loss: a cast of the logits, ``log_softmax`` and ``nll_loss``. Such a sequence is
a *chain*, and a range of its rows is a *tile*. Each operator in it (a *link*) returns a ``Deferred`` tensor, which
holds a graph and no memory. An operator with a small result (an *end*) evaluates the graph tile by tile, from the
real tensors that it reads (its *sources*). Any other use *fills* the tensor: it is computed in full.

Start at ``tiler.py``.
"""
