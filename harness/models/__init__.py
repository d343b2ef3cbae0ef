"""This package holds the built-in models."""
