"""Several token sequences in one row, with every common prefix stored once.

    [text][image]-+-[what color is the]-+-[cup? red]
                  |                     +-[car? blue]
                  +-[is it raining? no]

A token attends only to its ancestors and has its depth as position, so each sequence is computed exactly as it would
be alone. Molmo ("Molmo and PixMo: Open Weights and Open Data for State-of-the-Art Vision-Language Models") shares an
image among its annotations in this way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_debias.data.text import get_common_prefix_length


class TokenTree:
    """A prefix tree in depth-first order, so that a node's descendants directly follow it.

    Args:
        sequences: The token ids of each sequence.

    Attributes:
        token_ids: Each node's token.
        depths: Each node's depth.
        subtree_ends: For each node, the index of the first later node that is not its descendant.
        paths: For each sequence, its nodes.
    """

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self.token_ids: list[int] = []
        self.depths: list[int] = []
        self.subtree_ends: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        previous_sequence: list[int] = []
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            prefix_length = get_common_prefix_length(previous_sequence, sequence)
            self._close_subtrees(path[prefix_length:])
            new_node_count = len(sequence) - prefix_length
            path = path[:prefix_length] + list(range(len(self.token_ids), len(self.token_ids) + new_node_count))
            self.token_ids += sequence[prefix_length:]
            self.depths += range(prefix_length, len(sequence))
            self.subtree_ends += [0] * new_node_count
            self.paths[index], previous_sequence = path, sequence
        self._close_subtrees(path)

    def _close_subtrees(self, nodes: list[int]) -> None:
        for node in nodes:
            self.subtree_ends[node] = len(self.token_ids)


def build_tree_mask(subtree_ends: Tensor, query_nodes: Tensor) -> Tensor:
    """Build the attention mask of some nodes.

    Args:
        subtree_ends: [B, L] each row's `TokenTree.subtree_ends`.
        query_nodes: [B, K] node indices.

    Returns:
        [B, K, L] whether each node is the query node or one of its ancestors.
    """
    nodes = torch.arange(subtree_ends.shape[1], device=subtree_ends.device)
    return (nodes <= query_nodes[..., None]) & (query_nodes[..., None] < subtree_ends[:, None, :])


def convert_to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask, which eager attention would add to its scores without an error.

    Args:
        mask: [B, K, L] True where attention is allowed.
        dtype: That of the attention scores.

    Returns:
        [B, 1, K, L] 0 where attention is allowed, and the lowest finite value elsewhere.
    """
    additive_mask = torch.zeros(mask.shape, dtype=dtype, device=mask.device)
    return additive_mask.masked_fill_(~mask, torch.finfo(dtype).min)[:, None]
