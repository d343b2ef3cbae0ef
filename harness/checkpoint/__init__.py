"""This package turns a run's state into checkpoints and back, and decides when they are written and removed."""
