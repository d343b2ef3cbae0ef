# @package _global_
# A small GAN: two optimizers and two schedulers.
defaults:
  - override /model: gan
  - override /data: ring
  - override /task: gan
  - override /optimizer: adam
  - override /scheduler: cosine

name: gan
optimizer:
  lr: 0.002
  betas: [0.5, 0.999]
trainer:
  epochs: 100
checkpoint:
  every_steps: 200
