# A linear warm-up, then a straight line down over the rest of the run.
_kind_: linear
warmup_steps: 0
min_factor: 0.0   # the last learning rate, as a part of optimizer.lr
