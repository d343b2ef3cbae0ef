"""This package is the `search` command: it draws trials from a space, and trains them rung by rung."""
