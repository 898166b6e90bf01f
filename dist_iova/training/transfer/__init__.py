"""Resumes, warm starts and refits."""
