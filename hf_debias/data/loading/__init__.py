"""Loads a file, a directory, a Hub id or in-memory data as question tables."""
