"""What a model is trained to do. Start at ``task.py``; a new task is a file here and a name in ``catalog.py``."""
