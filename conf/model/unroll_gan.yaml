# @package _global_
# A GAN whose generator differentiates through the discriminator's next steps.
# The DTR paper's size: model.noise=4096 model.hidden=2048 model.unroll=60 batch_size=512
#   launch bench model=unroll_gan strategy=dtr budget=50%
defaults:
  - override /data: gaussians
  - _self_

model:
  _target_: tightfit.engine.models.gan.UnrolledGAN
  noise: 256
  hidden: 512
  unroll: 10  # discriminator steps; each keeps its activations and a copy of its weights
  unroll_lr: 0.01

batch_size: 256
optimizer:
  lr: 1.0e-4
