# torch's ReduceLROnPlateau. It measures on its own cadence, so eval.* cannot change the weights.
_kind_: plateau
monitor: val/loss   # a validation metric, or train/loss
mode: null          # as eval.mode
every_steps: null   # null is after each epoch
factor: 0.1
patience: 10
threshold: 1e-4
cooldown: 0
min_lr: 0.0
