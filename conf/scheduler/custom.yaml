# Any torch scheduler. Add its arguments with +scheduler.NAME=VALUE.
_target_: ???
interval: step   # step it after each step, or each epoch
