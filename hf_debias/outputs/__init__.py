"""Output files and directories: validated in advance, locked, and written atomically."""
