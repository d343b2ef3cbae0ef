# @package _global_
# The standard CIFAR recipe: ResNet-50 with a 3x3 stem, 200 epochs, the learning rate cut at 100 and 150.
defaults:
  - override /model: resnet50
  - override /data: cifar10
  - override /task: classify
  - override /scheduler: multistep

name: resnet50_cifar10
optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1e-4
trainer:
  epochs: 200
