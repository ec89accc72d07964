"""Run row-wise operators on a few rows at a time, so that their large intermediate results never exist in full.

A *row* is what a tensor has along one dimension: a token's features, or a voxel's channels. A sequence of operators
that treat each row alike, such as a loss or an MLP, is a *chain*, and a range of its rows is a *tile*. Each operator in
it (a *link*) returns a ``Deferred`` tensor, which holds a graph and no memory. When its bytes are needed it is
*filled*: a *sweep* evaluates the graph tile by tile, from the real tensors that it reads (its *sources*). The
small results that lead out of a chain, such as an MLP's output and its weights' gradients, are its *exits*.

Start at ``tiler.py``.
"""
