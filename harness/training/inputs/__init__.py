"""This package prepares the trainer's data: its splits, the order of its samples, and its micro-batches."""
