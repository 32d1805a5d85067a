"""Selects and collates the examples of each optimizer step."""
