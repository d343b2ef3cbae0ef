_kind_: constant
warmup_steps: 0
