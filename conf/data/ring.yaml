# Generated points in clusters on a circle: something for a GAN to imitate.
_kind_: ring
samples: 2048
modes: 8
batch_size: 128     # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: 0.0   # hold this part of the training data out for validation
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
