"""Keeps the keys of a state dict fixed when attributes are renamed."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn


class ModuleWithStateKeys(nn.Module):
    """A module that registers some attributes under other names.

    Weights files, optimizer states and sharded checkpoints are all keyed by the registered name, so none of them
    needs a migration when an attribute is renamed.

    Attributes:
        state_keys: Maps an attribute that holds a module, a parameter or a buffer to its key in the state dict.
    """

    state_keys: ClassVar[Mapping[str, str]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(self.state_keys.get(name, name), value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self, self.state_keys[name]) if name in self.state_keys else super().__getattr__(name)
