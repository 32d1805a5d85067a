"""BayesVQA's posterior over the perturbation `delta`, and the equations that depend on the energy."""

import torch
from torch import Tensor, nn

from hf_debias.serialization.state_keys import ModuleWithStateKeys

ANSWER_EMBEDDING_SIZE = 64  # below the hidden size, to limit the parameter count for a language model's vocabulary
MAX_LOG_STD = 5.0


def compute_energy(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute the free energy (Eq. 16).

    Args:
        logits: [S, A] the answer logits.
        temperature: The softmax temperature.

    Returns:
        [S] the energy.
    """
    return -temperature * (logits / temperature).logsumexp(-1)


def compute_prior_variance(scaled_energy: Tensor) -> Tensor:
    """Compute the variance of the prior over `delta` (Eq. 18).

    Args:
        scaled_energy: lambda1 times the centered energy.

    Returns:
        The variance, with the shape of `scaled_energy`.
    """
    return (-scaled_energy).exp()


def compute_sampling_scale(scaled_energy: Tensor) -> Tensor:
    """Compute the factor on the posterior's standard deviation (Eq. 21).

    Args:
        scaled_energy: lambda1 times the centered energy.

    Returns:
        The factor, with the shape of `scaled_energy`.
    """
    return 1 - scaled_energy


def compute_likelihood_weight(scaled_energy: Tensor) -> Tensor:
    """Compute the weight of the log-likelihood (Eq. 24).

    Args:
        scaled_energy: lambda1 times the centered energy.

    Returns:
        The weight, from 1 to 2, with the shape of `scaled_energy`.
    """
    return 1 + scaled_energy.sigmoid()


def compute_gaussian_kl(mean: Tensor, std: Tensor, prior_variance: Tensor) -> Tensor:
    """Compute `KL(N(mean, std^2) || N(0, prior_variance))` (Eq. 20).

    Args:
        mean: [S, hidden size] the posterior mean.
        std: [S, hidden size] the posterior standard deviation.
        prior_variance: [S, 1] the variance of the prior.

    Returns:
        [S, hidden size] the divergence in each dimension.
    """
    return 0.5 * ((std**2 + mean**2) / prior_variance - 1 + prior_variance.log()) - std.log()


class AnswerGate(ModuleWithStateKeys):
    """Mixes hidden states with an embedding of the label (Eq. 7-8). Only the posterior may use the result.

    Args:
        hidden_size: The hidden size of the joint branch.
        class_count: The number of answer classes.
    """

    state_keys = {"answer_embedding": "answer"}

    def __init__(self, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.answer_embedding = nn.Sequential(
            nn.Embedding(class_count, ANSWER_EMBEDDING_SIZE), nn.Linear(ANSWER_EMBEDDING_SIZE, hidden_size)
        )
        self.gate = nn.Linear(2 * hidden_size, hidden_size)

    def forward(self, hidden_states: Tensor, label_ids: Tensor) -> Tensor:
        """Interpolate between the hidden states and the label embeddings.

        Args:
            hidden_states: [S, hidden_size] the joint hidden states.
            label_ids: [S] the labels.

        Returns:
            [S, hidden_size] the input of the posterior.
        """
        label_embeddings = self.answer_embedding(label_ids)
        gate = self.gate(torch.cat([hidden_states, label_embeddings], -1)).sigmoid()
        return gate * hidden_states + (1 - gate) * label_embeddings


class DeltaEncoder(ModuleWithStateKeys):
    """Computes the Gaussian posterior over `delta`. At initialization it is close to the standard normal prior.

    Args:
        hidden_size: The hidden size of the joint branch.
        bottleneck_size: The size of the encoder's hidden layer.
    """

    state_keys = {"down_projection": "narrow", "up_projection": "widen"}

    def __init__(self, hidden_size: int, bottleneck_size: int) -> None:
        super().__init__()
        self.down_projection = nn.Linear(hidden_size, bottleneck_size)
        self.up_projection = nn.Linear(bottleneck_size, 2 * hidden_size)
        nn.init.normal_(self.up_projection.weight, std=1e-3)
        nn.init.zeros_(self.up_projection.bias)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the posterior's parameters.

        Args:
            hidden_states: [S, hidden_size] the joint hidden states, or the result of `AnswerGate`.

        Returns:
            The mean and the standard deviation, both [S, hidden_size].
        """
        mean, log_std = self.up_projection(nn.functional.gelu(self.down_projection(hidden_states))).chunk(2, -1)
        return mean, log_std.clamp(-MAX_LOG_STD, MAX_LOG_STD).exp()
