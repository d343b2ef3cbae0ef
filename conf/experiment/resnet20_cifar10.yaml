# @package _global_
# ResNet-20 in ten epochs of one cycle.
defaults:
  - override /model: resnet20
  - override /data: cifar10
  - override /task: classify
  - override /scheduler: onecycle

name: resnet20_cifar10
optimizer:
  lr: 0.2
  momentum: 0.9
  nesterov: true
  weight_decay: 5e-4
trainer:
  epochs: 10
