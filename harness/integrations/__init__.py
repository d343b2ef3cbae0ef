"""This package gives the trainers of Lightning and transformers a run, through `harness.attach`."""
