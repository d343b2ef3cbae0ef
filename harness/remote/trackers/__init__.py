"""This package sends a run's curve to experiment trackers, each of which gets it unbroken across all attempts."""
