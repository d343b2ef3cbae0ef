# @package _global_
# From examples/own_project: python -m harness train --config-dir conf experiment=spirals
defaults:
  - override /model: custom
  - override /data: custom
  - override /task: classify
  - override /optimizer: adamw
  - override /scheduler: cosine

name: spirals
model:
  _target_: spirals.Net
  width: 64
  arms: 3
data:
  train:
    _target_: spirals.Spirals
    count: 3000
    arms: ${model.arms}
  val_fraction: 0.1
optimizer:
  lr: 3e-3
trainer:
  epochs: 15
checkpoint:
  every_steps: 200
