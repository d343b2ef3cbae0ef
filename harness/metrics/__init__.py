"""This package writes each step's row to metrics.jsonl, and to its views: epochs.csv, TensorBoard and the terminal."""
