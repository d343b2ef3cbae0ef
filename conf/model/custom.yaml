# Any nn.Module. Add its arguments with +model.NAME=VALUE.
_target_: ???
