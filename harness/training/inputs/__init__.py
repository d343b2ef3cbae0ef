"""The trainer's data: its splits, the order of its samples, and how a batch is cut up."""
