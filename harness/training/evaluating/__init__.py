"""This package evaluates a model during training: its metrics, its averaged weights and its samples."""
