"""The host for a user's own script: `harness.Run`, and the shapes of loop that it supports."""
