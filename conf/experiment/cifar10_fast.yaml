# @package _global_
# A good CIFAR-10 model in ten epochs on a CPU, after Keller Jordan's airbench. On a GPU: cifar10_fast_gpu.
defaults:
  - override /model: airbench
  - override /data: cifar10
  - override /task: classify
  - override /optimizer: muon
  - override /scheduler: linear

name: cifar10_fast
precision: auto
model:
  widths: [48, 160, 256]
data:
  batch_size: 500
  crop: 2
  padding: reflect
  flip: alternate
  drop_last: true
task:
  label_smoothing: 0.2
optimizer:
  lr: 0.11
  momentum: 0.6
  iterations: 3
  renormalize: true
  groups:
    biases: {match: ["*.bias"], lr: 26, momentum: 0.85, weight_decay: 2.5e-4}
    head: {match: [head], lr: 335, momentum: 0.85, weight_decay: 2e-5, orthogonalize: false}
trainer:
  epochs: 10
eval:
  every_steps: 10000   # six views of the test images cost almost half an epoch
