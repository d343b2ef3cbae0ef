"""Work on the live objects that a run tracks: tell their kinds, find what they hide, and restore them in place."""
