"""Filters and splits events into a store; public and synthetic data sets."""
