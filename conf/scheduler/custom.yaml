# Any torch scheduler. Add its arguments with +scheduler.NAME=VALUE.
# The values total_steps and steps_per_epoch stand for those numbers.
_target_: ???
interval: step   # step it after each step, or each epoch
