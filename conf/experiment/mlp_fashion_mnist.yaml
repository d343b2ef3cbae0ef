# @package _global_
# The 256-128-100 MLP from Fashion-MNIST's own benchmark list.
defaults:
  - override /data: fashion_mnist
  - override /task: classify
  - override /optimizer: adam
  - override /scheduler: cosine

name: mlp_fashion_mnist
model:
  hidden: [256, 128, 100]
data:
  val_fraction: 0.05
trainer:
  epochs: 15
