"""The run folder: its format, saving and loading."""
