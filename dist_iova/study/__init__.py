"""Tunes a model's settings, and compares models over data sets and seeds."""
