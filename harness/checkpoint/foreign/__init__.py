"""This package reads other programs' checkpoints, and exports the harness's own in formats that they read."""
