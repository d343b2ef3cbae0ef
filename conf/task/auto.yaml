# classify if the targets are whole numbers, otherwise regress.
_kind_: auto
