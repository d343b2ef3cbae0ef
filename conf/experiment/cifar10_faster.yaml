# @package _global_
# cifar10_fast in about half of cifar10_fast_gpu's time on a CPU. Its first seven epochs train on smaller images.
defaults:
  - cifar10_fast

name: cifar10_faster
model:
  whiten_on: 5000
data:
  batch_size: 1000
  early_sizes: [20, 20, 20, 20, 24, 24, 24]
optimizer:
  lr: 0.12
  momentum: 0.7
  groups:
    biases: {lr: 53}
    head: {lr: 670}
