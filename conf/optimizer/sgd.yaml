_kind_: sgd
lr: 0.01
momentum: 0.0
dampening: 0.0
nesterov: false
weight_decay: 0.0
groups: null   # such as {head: {match: [fc], lr: 0.01}}
