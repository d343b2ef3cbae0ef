"""Training on several ranks, real or virtual."""
