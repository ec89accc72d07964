"""Send a run's config and metrics to TensorBoard, Weights & Biases or MLflow."""
