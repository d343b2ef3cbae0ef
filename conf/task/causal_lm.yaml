# Predict each next token. Evaluated by loss and perplexity.
_kind_: causal_lm
