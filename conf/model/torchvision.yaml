# One of torchvision's classifiers, with a new head.
_kind_: torchvision
name: resnet18
weights: DEFAULT   # or another of torchvision's names for them; null is random
