"""Auxiliary heads that several objectives use."""

from torch import Tensor, nn


class LogitCorrection(nn.Module):
    """A trainable head that adds a low-rank function of a branch's hidden states to its logits.

    Args:
        hidden_size: The branch's hidden size.
        class_count: The number of answer classes.
        rank: The bottleneck size, which limits the parameter count for a language model's vocabulary.
    """

    def __init__(self, hidden_size: int, class_count: int, rank: int = 8) -> None:
        super().__init__()
        self.correction = nn.Sequential(
            nn.LayerNorm(hidden_size, elementwise_affine=False),
            nn.Linear(hidden_size, rank),
            nn.GELU(),
            nn.Linear(rank, class_count),
        )

    def forward(self, hidden_states: Tensor, logits: Tensor) -> Tensor:
        """Correct the logits. Both inputs are detached.

        Args:
            hidden_states: [S, hidden_size] the branch's hidden states.
            logits: [S, A] the branch's logits.

        Returns:
            [S, A] the corrected logits.
        """
        return logits.detach() + self.correction(hidden_states.detach())
