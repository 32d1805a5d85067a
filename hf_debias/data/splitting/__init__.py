"""Validation and changed-prior splits, which keep images and groups together."""
