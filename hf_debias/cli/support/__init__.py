"""Code that several commands use, or that one command delegates to."""
