# The small CIFAR network of He et al. (2016): three stages of 16, 32 and 64 channels.
_kind_: resnet20
