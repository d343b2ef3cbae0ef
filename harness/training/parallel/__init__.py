"""This package trains on several ranks, real or virtual."""
