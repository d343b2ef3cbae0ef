# torch's OneCycleLR over the whole run, peaking at optimizer.lr.
_kind_: onecycle
pct_start: 0.3
div_factor: 25.0
final_div_factor: 10000.0
anneal_strategy: cos
cycle_momentum: false   # true replaces the optimizer's momentum with a cycle from 0.95 to 0.85
