# torchvision's ResNet-50.
_kind_: resnet50
stem: cifar       # cifar: 3x3, no max-pool. imagenet: 7x7 with max-pool
outputs: null     # null is the number of classes
