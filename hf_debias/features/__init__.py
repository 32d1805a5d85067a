"""Frozen image encoders, and the caches and stores of their outputs."""
