# Cross-entropy, scored by accuracy.
_kind_: classify
label_smoothing: 0.0
