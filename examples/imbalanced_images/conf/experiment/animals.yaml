# @package _global_
# Fine-tune a pretrained ResNet-18 on classes of very different sizes, until its macro F1 stops rising.
defaults:
  - override /model: custom
  - override /data: image_folder
  - override /optimizer: adamw

name: animals
model:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: true
  num_classes: 4
data:
  root: data/animals
  size: 64
  min_area: 0.6
  sampler: balanced
optimizer:
  lr: 0.0005
  groups:
    head: {match: [fc], lr: 0.005}
trainer:
  epochs: 30
  freeze: [conv1, bn1, layer1, layer2]
eval:
  monitor: val/f1
  patience: 2
  metrics:
    f1: {_target_: torchmetrics.classification.MulticlassF1Score, num_classes: 4, average: macro}
