"""This package is the built-in trainer. It builds objects from a config, and trains and evaluates them."""
