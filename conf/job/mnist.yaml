# Train a classifier on MNIST, as a pipeline with one stage per GPU (two without any).
#   launch mnist.yaml model.name=resnet18 epochs=3
# It downloads MNIST unless data.root is set. For a folder of grey images, add data=mnist_folder data.root=DIR.
model: torchvision
model.name: resnet50  # vgg11 and vgg16 also need data.size=32
model.num_classes: 10
data: mnist
loss: cross_entropy  # the negative log-likelihood of the logits' softmax

strategy: gpipe
strategy.balance: time
batch_size: 128  # micro-batches of 32
microbatches: 4

optimizer: sgd
optimizer.lr: 0.01
optimizer.momentum: 0.5
epochs: 1
seed: 1
