# @package _global_
# The recipe of Intel's XPU training example: stock ResNet-50 with 1,000 outputs, on enlarged images.
defaults:
  - override /model: resnet50
  - override /data: cifar10
  - override /task: classify

name: resnet50_cifar10_224
model:
  stem: imagenet
  outputs: 1000
data:
  size: 224
  crop: 0
  flip: false
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
optimizer:
  lr: 0.001
  momentum: 0.9
trainer:
  epochs: 1
checkpoint:
  every_steps: 200
eval:
  test: false
