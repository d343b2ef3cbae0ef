"""This package reads a search's folder: the trials that it plans, how far each has got, and which is the best."""
