"""From logs to a memory-mapped store, and from the store to batches."""
