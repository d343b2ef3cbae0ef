"""This package keeps a script that is run again from changing the user's files."""
