"""Models that score from counts of items and of pairs."""
