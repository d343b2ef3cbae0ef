# @package _global_
# Seven steps an epoch, the last of them short, and 21 in all.
defaults:
  - override /model: custom
  - override /data: custom
  - override /scheduler: cosine

name: tiny
device: cpu
model:
  _target_: mine.Net
data:
  train:
    _target_: mine.Samples
    count: 54
  val:
    _target_: mine.Samples
    count: 19
  batch_size: 8
optimizer:
  lr: 0.05
  momentum: 0.9
trainer:
  epochs: 3
checkpoint:
  every_steps: 5
