"""This package implements `export --format`: a folder with a model that works without the harness."""
