"""Other programs' checkpoints: reading theirs, and writing ours in their formats."""
