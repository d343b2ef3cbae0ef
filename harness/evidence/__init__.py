"""Evidence that a run really continued: its status, checks, comparisons, drills and reports."""
