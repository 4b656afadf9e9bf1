"""A run's record: its folder, flags, checkpoints, uploads and trackers, and the terminal."""
