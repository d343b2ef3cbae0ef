"""This package implements `data=csv`: it reads a table, learns how to encode its columns, and makes tensors of it."""
