# @package _global_
# Three hidden layers of 512 on CIFAR-10.
defaults:
  - override /data: cifar10
  - override /task: classify
  - override /scheduler: cosine

name: mlp_cifar10
model:
  hidden: [512, 512, 512]
data:
  crop: 2
  val_fraction: 0.04
optimizer:
  lr: 0.02
  momentum: 0.9
  nesterov: true
  weight_decay: 5e-4
trainer:
  epochs: 15
