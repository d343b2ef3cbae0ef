"""A run's folder as a format: its files, history, recipe, status and recorded code. Nothing here imports torch."""
