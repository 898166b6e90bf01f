"""Exact full-catalogue ranking metrics, sharded over workers."""
