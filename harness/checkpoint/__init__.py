"""Checkpoints: state as a tree, its files, and when they are written and removed."""
