# @package _global_
# An MLP on a table, with no code.
defaults:
  - override /data: csv
  - override /optimizer: adamw

name: wine
model:
  hidden: [32]
  dropout: 0.1
data:
  path: wine.csv
  target: cultivar
  batch_size: 16
trainer:
  epochs: 20
eval:
  monitor: val/loss
