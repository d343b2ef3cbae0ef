# Your own images, in <root>/train/<class>/, and perhaps val/ and test/.
_kind_: image_folder
size: 224           # the side of the square that the model gets
resize: null        # evaluation resizes the shorter side to this, and cuts out the middle; null is size
interpolation: bilinear   # or nearest, bicubic, lanczos
preprocessing: auto # where size, resize, interpolation, mean and std come from while they are at their defaults:
                    # model (timm's or torchvision's own), settings (this file), or auto (init_from's run, or this file)
pinned: []          # those of the five that win even at their defaults; a command adds the ones that it sets
min_area: 0.35      # a training crop covers at least this part of its image; 1 crops as for evaluation
flip: true
color_jitter: 0.0   # such as 0.3
rand_augment: 0     # the magnitude, such as 9
erase: 0.0          # the probability, such as 0.25
mixup: 0.0          # the alpha, such as 0.2
cutmix: 0.0         # the alpha, such as 1
mean: [0.485, 0.456, 0.406]   # ImageNet's
std: [0.229, 0.224, 0.225]
batch_size: 32      # of one update, over all ranks and micro-batches
drop_last: false    # leave out an epoch's short last batch
val_fraction: null  # null holds a tenth out, unless there is a val/
folds: null         # for cross-validation: divide the training data into this many folds
fold: null          # and validate on this one, counted from 0
sampler: shuffle    # or balanced, or a sampler's _target_
root: data
workers: 0          # loader processes, for data=custom and image_folder
