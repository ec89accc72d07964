# @package _global_
# PyTorch's encoder-decoder nn.Transformer, narrowed so that activations dominate.
# The DTR paper's size: model.width=512 model.feedforward=2048
#   launch bench model=transformer strategy=dtr budget=50%
defaults:
  - override /data: synthetic_pairs
  - _self_

model:
  _target_: tightfit.engine.models.transformer.Transformer
  width: 64
  heads: 16
  encoder_layers: 12
  decoder_layers: 6
  feedforward: 256
  dropout: 0.1

batch_size: 32
