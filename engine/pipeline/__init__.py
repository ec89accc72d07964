"""GPipe: cut an unedited model into stages and run them as processes.

``cutting`` chooses the cuts between the model's blocks (its *units*), ``partial`` runs the part of a forward pass
that lies between two cuts, and ``running`` schedules the micro-batches over the stages.
"""
