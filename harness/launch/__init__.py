"""Processes: finding a run, starting its attempts, watching them, and sweeping."""
