"""The on-disk format of a prepared data set, and batches of its rows."""
