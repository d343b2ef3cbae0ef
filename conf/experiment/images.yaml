# @package _global_
# Fine-tune torchvision's pretrained ResNet-18 on your own folder of images. Give data.root.
defaults:
  - override /model: torchvision
  - override /data: image_folder
  - override /optimizer: adamw
  - override /scheduler: cosine

name: images
data:
  preprocessing: model
optimizer:
  lr: 0.0003
trainer:
  epochs: 10
