"""One HTML page on a run or a study, with its tables."""
