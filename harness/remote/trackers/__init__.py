"""Experiment trackers, which each get one unbroken curve for a run."""
