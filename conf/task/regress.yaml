# Mean squared error.
_kind_: regress
