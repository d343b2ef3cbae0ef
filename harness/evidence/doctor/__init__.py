"""This package is `doctor --test --full`. `full_test.py` lists its checks, and runs each in a process of its own."""
