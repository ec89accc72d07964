# Train an ImageNet classifier on an image folder, as a pipeline with one stage per GPU (two without any).
#   launch imagenet.yaml data.root=DIR epochs=90
# For 512 x 512 images used as stored, add data=highres.
model: torchvision
model.name: resnet50  # or resnet18, resnet152, vgg11, vgg16, mobilenet_v2, ...
data: imagefolder
workers: 2

strategy: gpipe
strategy.balance: time
batch_size: 32  # micro-batches of 8
microbatches: 4

optimizer: sgd
optimizer.lr: 0.1
optimizer.momentum: 0.9
optimizer.weight_decay: 1.0e-4
epochs: 1
seed: 1
