# Fashion-MNIST, by Zalando Research.
_kind_: fashion_mnist
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com
size: 28            # images are resized to this
early_sizes: []     # the size of the images in each of the first epochs, such as [20, 24]
crop: 0             # shift each training image by up to this many pixels
padding: zeros      # or reflect: what a shift brings into view
flip: false         # mirror half at random; alternate mirrors each image in every other epoch
mean: [0.2860]
std: [0.3530]
batch_size: 128     # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: 0.0   # hold this part of the training data out for validation
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
