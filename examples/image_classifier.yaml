# Fit a pretrained timm model to the images in DIR/train/CLASS/ and DIR/val/CLASS/. Needs the hf extra and timm.
#   launch examples/image_classifier.yaml data.root=DIR
model: hf
model.name: timm/resnet18.a1_in1k
model.task: image_classification
data: imagefolder

batch_size: 16
epochs: 3
optimizer.lr: 3.0e-4
scheduler: cosine
