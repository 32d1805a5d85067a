"""Backbones turn a batch into `Pathways` or answers. `registry.py` lists the families."""
