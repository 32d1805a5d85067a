"""Scores each prediction against its references."""
