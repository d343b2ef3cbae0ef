"""This package uses saved checkpoints: it chooses one, and forks, evaluates or predicts from it."""
