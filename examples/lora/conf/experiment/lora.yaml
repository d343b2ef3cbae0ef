# @package _global_
# Only the adapter is trained, so only the adapter is in each checkpoint.
defaults:
  - override /model: custom
  - override /data: custom
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /scheduler: linear

name: lora
model: {_target_: lora.model, rank: 4, dropout: 0.05}
data:
  train: {_target_: lora.paragraphs, start: 16, stop: 112, tokens: 48}
  val: {_target_: lora.paragraphs, start: 0, stop: 16, tokens: 48}
  collate_fn: {_target_: lora.padding}
  batch_size: 8
optimizer:
  lr: 0.003
scheduler:
  warmup_steps: 2
trainer:
  epochs: 2
  eval_modules: train   # the base's dropout too
checkpoint:
  every_steps: 5
