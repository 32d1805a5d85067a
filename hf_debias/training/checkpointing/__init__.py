"""Saving, selecting and resuming checkpoints."""
