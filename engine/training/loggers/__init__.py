"""Send a run's config and figures to TensorBoard, Weights & Biases or MLflow."""
