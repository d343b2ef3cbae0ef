_kind_: adamw
lr: 0.001
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
amsgrad: false
groups: null   # such as {head: {match: [fc], lr: 0.01}}
