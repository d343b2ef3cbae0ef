# An object with loss(model, batch, objective) and evaluate(model, batch).
_target_: ???
