"""The loss curve: metrics.jsonl, the views of it, and what it says about a seam."""
