"""The drill trains a few steps straight and again with interruptions, to see whether a run would resume exactly."""
