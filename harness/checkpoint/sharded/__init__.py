"""This package writes and reads format 2, in which each rank has a file with its own rows of every sharded tensor."""
