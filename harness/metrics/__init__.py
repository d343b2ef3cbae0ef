"""What a run logs: metrics.jsonl, and the views of it."""
