"""Runs a function on N workers. The only package that imports Ray."""
