"""This package starts training: it finds the run, and supervises one run, a sweep, a rank or a rerun."""
