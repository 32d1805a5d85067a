"""Backbones that predict one of the most frequent training answers. A family is one module."""
