"""This package reads and writes a run's folder: its history, recipe, status and code. It never imports torch."""
