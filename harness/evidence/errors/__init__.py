"""This package implements `eval --errors`: a page that shows what a model gets wrong."""
