# Nesterov momentum, with the update to each matrix or bank of filters orthogonalized.
_kind_: muon
lr: 0.02
momentum: 0.95
weight_decay: 0.0     # decoupled
orthogonalize: true   # false, in a group: plain Nesterov momentum, as biases always have
iterations: 5         # of Newton-Schulz
renormalize: false    # scale each such weight to rows of length 1, on average, before its update
groups: null          # such as {head: {match: [fc], orthogonalize: false}}
