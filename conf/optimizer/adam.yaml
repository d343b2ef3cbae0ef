_kind_: adam
lr: 0.001
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
amsgrad: false
groups: null   # such as {head: {match: [fc], lr: 0.01}}
