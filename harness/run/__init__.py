"""The core of a run, for any loop: its state, checkpoints, curve, seams and stops. Start reading at core.py."""
