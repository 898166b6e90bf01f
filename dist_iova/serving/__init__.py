"""Lists from a trained run, in the ids that the user gave."""
