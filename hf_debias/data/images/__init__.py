"""Image decoding, paths and identity."""
