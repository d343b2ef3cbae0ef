# CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
_kind_: cifar10
url: https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
size: 32            # images are resized to this
early_sizes: []     # the size of the images in each of the first epochs, such as [20, 24]
crop: 4             # shift each training image by up to this many pixels
padding: zeros      # or reflect: what a shift brings into view
flip: true          # mirror half at random; alternate mirrors each image in every other epoch
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
batch_size: 128     # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: 0.0   # hold this part of the training data out for validation
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
