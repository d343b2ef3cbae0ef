# @package _global_
# cifar10_fast at the widths and batch size that suit a GPU, which are airbench's own.
defaults:
  - cifar10_fast

name: cifar10_fast_gpu
model:
  widths: [64, 256, 256]
data:
  batch_size: 2000
optimizer:
  lr: 0.24
  groups:
    biases: {lr: 106, weight_decay: 2.5e-4}
    head: {lr: 1340, weight_decay: 2e-5}
trainer:
  epochs: 8
