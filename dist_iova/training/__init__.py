"""The one training loop, shared by every model and every number of workers."""
