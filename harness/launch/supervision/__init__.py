"""This package keeps a run going: it starts an attempt, watches it, and starts another after a crash.

Begin with `supervisor.py`, which has the loop. The `*_attempts.py` files say what is started and what may be done
about a crash. The `*child.py` files watch one attempt's process.
"""
