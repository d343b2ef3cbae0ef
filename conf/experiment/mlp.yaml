# @package _global_
# The default: a 10-500-1000-500-100 MLP on generated data. Needs no download.
defaults:
  - override /optimizer: adam

name: mlp
data:
  val_samples: 200
optimizer:
  lr: 0.0003
trainer:
  epochs: 75
checkpoint:
  every_steps: 200
eval:
  every_steps: 200
