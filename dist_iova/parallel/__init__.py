"""The process group, and which worker owns which users."""
