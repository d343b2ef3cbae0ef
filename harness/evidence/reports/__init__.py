"""This package draws the pages and pictures of `report`, for runs and for searches."""
