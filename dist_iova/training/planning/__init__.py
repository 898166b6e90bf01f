"""Resolves a job's settings, and plans its memory."""
