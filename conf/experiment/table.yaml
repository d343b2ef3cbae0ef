# @package _global_
# A small MLP on your own CSV file, until validation stops improving. Give data.path and data.target.
defaults:
  - override /data: csv
  - override /optimizer: adamw

name: table
model:
  hidden: [128, 64]
  dropout: 0.1
trainer:
  epochs: 200
eval:
  monitor: val/loss   # accuracy moves in steps on a small table, and would end the run too soon
  patience: 10
