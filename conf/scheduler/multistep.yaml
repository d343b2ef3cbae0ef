# The learning rate is multiplied by gamma at each milestone.
_kind_: multistep
warmup_steps: 0
milestones: [100, 150]
gamma: 0.1
interval: epoch   # what the milestones count: epoch or step
