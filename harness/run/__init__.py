"""One run's state, checkpoints, curve and stop signals, for any loop."""
