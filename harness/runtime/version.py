"""This module holds the release's version, which pyproject.toml reads too."""

__version__ = "0.1.0"
