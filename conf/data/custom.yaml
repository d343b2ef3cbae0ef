# Any Dataset or stream. Add its arguments with +data.train.NAME=VALUE, and write paths as ${data.root}/x.
train:
  _target_: ???
val:
  _target_: null
test:
  _target_: null
collate_fn: null    # a function's dotted name
val_collate_fn: null   # for validation and the test, if not the same; use it to keep mixup out of them
shuffle_window: null   # for a stream: how many samples are shuffled together
batch_size: 32      # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: 0.0   # hold this part of the training data out for validation
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
