# Train a small CNN past 88% test accuracy on Fashion-MNIST, in two epochs.
#   launch fashion_mnist.yaml strategy=offload slices=2
model: cnn
data: fashion_mnist
batch_size: 128
optimizer: adamw
optimizer.lr: 2.0e-3
scheduler: cosine
epochs: 2
