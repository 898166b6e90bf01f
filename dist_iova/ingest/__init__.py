"""Reads any table or log as typed events."""
