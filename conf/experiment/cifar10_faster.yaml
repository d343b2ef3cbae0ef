# @package _global_
# cifar10_fast in about half of cifar10_fast_gpu's time on a CPU. Its first six epochs train on smaller images.
defaults:
  - cifar10_fast

name: cifar10_faster
model:
  whiten_on: 5000
data:
  batch_size: 800
  early_sizes: [24, 24, 24, 24, 24, 24]
optimizer:
  lr: 0.135
  momentum: 0.74
  groups:
    biases: {lr: 40, weight_decay: 3.8e-4}
    head: {lr: 690, weight_decay: 1.3e-5}
scheduler:
  warmup_steps: 30
trainer:
  epochs: 9
