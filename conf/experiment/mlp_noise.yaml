# @package _global_
# The same MLP on targets that are pure noise. The loss settles just under 1.
name: mlp_noise
data:
  targets: noise
optimizer:
  lr: 0.01
trainer:
  epochs: 100
