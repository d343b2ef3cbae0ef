# Linear layers with ReLU. The data gives the first and last sizes.
_kind_: mlp
hidden: [500, 1000, 500]
dropout: 0.0
batch_norm: false
