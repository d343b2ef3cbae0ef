"""Object stores and experiment trackers. Their clients do not survive a fork, so only an uploader imports them."""
