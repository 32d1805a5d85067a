"""Backbones that decode an answer token by token. A family is one module."""
