# Any torch optimizer. Add its arguments with +optimizer.NAME=VALUE.
_target_: ???
lr: 0.001
