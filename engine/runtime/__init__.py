"""Keep storages resident or absent while a model runs."""
