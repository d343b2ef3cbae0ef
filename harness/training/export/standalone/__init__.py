"""These programs import nothing of the harness: one is copied into each export, and the other tries it out."""
