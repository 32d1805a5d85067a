"""BayesVQA's settings and loss terms."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_debias.config_fields import ValueRange, create_boolean_field, create_field
from hf_debias.objectives.base import Objective, ObjectiveSettings, SettingDefault
from hf_debias.objectives.baselines.logit_adjust import compute_prior_offset
from hf_debias.objectives.bayesvqa.perturbation import (
    AnswerGate,
    DeltaEncoder,
    compute_energy,
    compute_gaussian_kl,
    compute_likelihood_weight,
    compute_prior_variance,
    compute_sampling_scale,
)
from hf_debias.objectives.bayesvqa.unimodal_contrast import UnimodalContrast
from hf_debias.objectives.heads import LogitCorrection
from hf_debias.objectives.running_statistics import RunningStatistics
from hf_debias.pathways import Layout, Needs, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys

MAX_NORMALIZED_ENERGY = 0.3  # keeps the sampling scale positive at the default `energy_scale` of 3
MAX_SCALED_ENERGY = 5.0  # with `as_printed`; keeps the prior variance finite
KL_WARMUP_FRACTION = 0.2


@dataclass
class BayesVQASettings(ObjectiveSettings):
    """BayesVQA's settings.

    Attributes:
        epv: Whether to use the energy-guided prior variance.
        eps: Whether to use energy-guided posterior sampling.
        elr: Whether to use energy-guided likelihood reweighting.
        ecl: Whether to add the energy-coherence loss.
        cross_modal: Whether to add the cross-modal energy alignment loss.
        answer_gate: Whether the posterior is conditioned on the label.
        contrastive: Whether to add the unimodal contrastive loss.
        energy_scale: lambda1, the scale of the energy in EPV, EPS and ELR.
        energy_temperature: The temperature of the energy.
        ecl_weight: lambda2, the weight of the energy-coherence loss.
        contrastive_weight: The weight of the unimodal contrastive loss.
        posterior_samples: m, the number of Monte Carlo samples per question.
        delta_hidden_size: The hidden size of the delta encoder.
        base_loss: The answer loss.
        likelihood: The definition of `log p(h | delta)`.
        delta_scale: The scale of the perturbation, relative to the RMS of the hidden state.
    """

    epv: bool = create_boolean_field(True, "Energy-guided prior variance (Eq. 18).")
    eps: bool = create_boolean_field(True, "Energy-guided posterior sampling (Eq. 21).")
    elr: bool = create_boolean_field(True, "Energy-guided likelihood reweighting (Eq. 24).")
    ecl: bool = create_boolean_field(True, "The energy-coherence loss (Eq. 27).")
    cross_modal: bool = create_boolean_field(True, "The cross-modal energy alignment (Eq. 28).")
    answer_gate: bool = create_boolean_field(True, "Condition the posterior on the label (Eq. 7-8).")
    contrastive: bool = create_boolean_field(False, "The unimodal contrastive term, which Eq. 29 omits.")
    energy_scale: float = create_field(3.0, "lambda1, the scale of the energy in EPV, EPS and ELR.", ValueRange(0))
    energy_temperature: float = create_field(1.0, "The temperature of Eq. 16.", ValueRange(1e-3))
    ecl_weight: float = create_field(0.02, "lambda2, the weight of the energy-coherence loss.", ValueRange(0))
    contrastive_weight: float = create_field(0.1, "The weight of the contrastive term.", ValueRange(0))
    posterior_samples: int = create_field(1, "m, the number of Monte Carlo samples per question.", ValueRange(1))
    delta_hidden_size: int = create_field(256, "The hidden size of the delta encoder.", ValueRange(1))
    base_loss: str | None = create_field(None, "The answer loss. Default: logit_adjust.", ["logit_adjust", "plain"])
    likelihood: str | None = create_field(
        None, "log p(h | delta): of the label (default), or of h under a Gaussian decoder.", ["label", "gaussian"]
    )
    delta_scale: float = create_field(
        0.02, "The scale of the perturbation, relative to the RMS of the hidden state.", ValueRange(0)
    )


class BayesVQA(Objective, ModuleWithStateKeys):
    """Trains on `h + delta`, where the distribution of `delta` depends on the energy. Inference uses only `h`.

    Attributes:
        posterior: Computes the mean and the standard deviation of `delta`.
        energy_statistics: The running statistics of the energy of the corrected logits.
        answer_gate: Conditions the posterior's input on the label, or `None`.
        contrast: The unimodal contrastive loss, or `None`.
        decoder: Reconstructs `h` from `delta` for the Gaussian likelihood, or `None`.
        branch_heads: A head for each unimodal branch of a generator.
    """

    paper = "BayesVQA: Energy-Guided Bayesian Debiasing for Language-Bias-Robust Visual Question Answering"
    Settings = BayesVQASettings
    setting_defaults = {
        "base_loss": SettingDefault("logit_adjust", as_printed="plain"),
        "likelihood": SettingDefault("label", as_printed="gaussian"),
    }
    state_keys = {"energy_statistics": "energies"}

    def __init__(self, settings: BayesVQASettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        settings = self.settings
        hidden_size, uses_unimodal_branches = layout.joint_width, settings.cross_modal or settings.contrastive
        self.needs = Needs(
            question=uses_unimodal_branches,
            vision=uses_unimodal_branches,
            prior=settings.base_loss == "logit_adjust",
            unimodal_gradient=settings.contrastive,
        )
        self.posterior = DeltaEncoder(hidden_size, settings.delta_hidden_size)
        self.energy_statistics = RunningStatistics()
        self.answer_gate = AnswerGate(hidden_size, layout.classes) if settings.answer_gate else None
        self.contrast = UnimodalContrast(layout) if settings.contrastive else None
        self.decoder = None
        if settings.likelihood == "gaussian":
            bottleneck_size = settings.delta_hidden_size
            self.decoder = nn.Sequential(
                nn.Linear(hidden_size, bottleneck_size), nn.GELU(), nn.Linear(bottleneck_size, hidden_size)
            )
        # A classifier's branches already have heads. For a generator, the unimodal losses train these, not the adapter.
        self.branch_heads = nn.ModuleDict(
            {
                name: LogitCorrection(getattr(layout, f"{name}_width"), layout.classes)
                for name in ("question", "vision")
                if uses_unimodal_branches and layout.kind == "generator"
            }
        )

    def _compute_mean_energy(self, logits: Tensor, pathways: Pathways) -> Tensor:
        """Return the [Q] energy of `logits`, averaged over each question's slots except the stop token."""
        return pathways.per_question(compute_energy(logits, self.settings.energy_temperature), with_stop=False)

    def compute_scaled_energy(self, corrected_energy: Tensor) -> Tensor:
        """Compute lambda1 times the centered energy (Eq. 17).

        The result is bounded, because otherwise Eq. 18 overflows and Eq. 21 becomes negative.

        Args:
            corrected_energy: [Q] the energy of the logits of `h + delta`.

        Returns:
            [Q] the scaled energy, which the documentation calls the guide `g`.
        """
        if self.settings.as_printed:
            scaled_energy = self.settings.energy_scale * self.energy_statistics.center(corrected_energy)
            return scaled_energy.clamp(-MAX_SCALED_ENERGY, MAX_SCALED_ENERGY)
        z_score = self.energy_statistics.standardize(corrected_energy)
        return self.settings.energy_scale * MAX_NORMALIZED_ENERGY * z_score.tanh()

    def _compute_answer_loss(self, logits: Tensor, pathways: Pathways) -> Tensor:
        if self.needs.prior:
            logits = logits + self.strength * compute_prior_offset(pathways.prior)
        return pathways.cross_entropy(logits)

    def _reduce_hidden_dimension(self, values: Tensor, pathways: Pathways) -> Tensor:
        """Reduce [S, hidden size] to [Q]. The default is a mean, because the paper's sum dominates the answer loss."""
        return pathways.per_question(values.sum(-1) if self.settings.as_printed else values.mean(-1))

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        settings, hidden_states = self.settings, pathways.joint.hidden
        hidden_rms = hidden_states.detach().square().mean(-1, keepdim=True).sqrt().clamp(min=1e-6)
        if settings.as_printed:
            encoder_input, delta_scale = hidden_states, 1.0
        else:
            # Scaling by the RMS preserves a pretrained model's outputs; detaching stops the KL term's gradient.
            encoder_input, delta_scale = hidden_states.detach() / hidden_rms, settings.delta_scale * hidden_rms
        mean, std = self.posterior(
            self.answer_gate(encoder_input, pathways.labels.classes) if self.answer_gate else encoder_input
        )

        # Eq. 17 needs the corrected energy before `delta` is sampled, so it is evaluated at the posterior mean.
        with torch.no_grad():
            energy_at_mean = self._compute_mean_energy(pathways.head(hidden_states + delta_scale * mean), pathways)
            self.energy_statistics.observe(energy_at_mean)
            scaled_energy = self.compute_scaled_energy(energy_at_mean)
        slot_energy = scaled_energy[pathways.owner, None]
        prior_variance = compute_prior_variance(slot_energy) if settings.epv else torch.ones_like(slot_energy)
        sampling_std = compute_sampling_scale(slot_energy) * std if settings.eps else std

        sample_results = []
        for noise in pathways.noise(settings.posterior_samples, hidden_states.shape[-1]).unbind(1):
            delta = mean + sampling_std * noise
            logits = pathways.head(hidden_states + delta_scale * delta)
            answer_loss = reconstruction_loss = self._compute_answer_loss(logits, pathways)
            if self.decoder:
                squared_error = 0.5 * (self.decoder(delta) - encoder_input.detach()) ** 2
                reconstruction_loss = self._reduce_hidden_dimension(squared_error, pathways)
            energy = self._compute_mean_energy(logits, pathways)
            sample_results.append(torch.stack([answer_loss, reconstruction_loss, energy]))
        corrected_loss, reconstruction_loss, corrected_energy = torch.stack(sample_results).mean(0)

        if settings.elr:
            reconstruction_loss = compute_likelihood_weight(scaled_energy) * reconstruction_loss
        kl_weight = 1.0 if settings.as_printed else min(pathways.progress / KL_WARMUP_FRACTION, 1.0)
        losses = {
            "corrected": corrected_loss,
            "reconstruction": reconstruction_loss,
            "kl": kl_weight * self._reduce_hidden_dimension(compute_gaussian_kl(mean, std, prior_variance), pathways),
        }
        if not settings.as_printed:  # inference uses the unperturbed hidden states, so they also need a loss
            losses["answer"] = self._compute_answer_loss(pathways.joint.logits, pathways)
        if settings.ecl:
            energy_increase = corrected_energy - self._compute_mean_energy(pathways.joint.logits, pathways)
            losses["energy_coherence"] = settings.ecl_weight * energy_increase.relu()
        pathways.notes["energy"] = energy_at_mean
        return losses | self._compute_unimodal_losses(pathways) if self.needs.question else losses

    def _compute_unimodal_losses(self, pathways: Pathways) -> dict[str, Tensor]:
        branch_logits = {}
        for name in ("question", "vision"):
            branch = getattr(pathways, name)
            branch_logits[name] = (
                self.branch_heads[name](branch.hidden, branch.logits) if self.branch_heads else branch.logits
            )
        # The branches must be trained, or their energies and predictions would be uninformative.
        losses = {name: pathways.cross_entropy(logits) for name, logits in branch_logits.items()}
        if self.settings.cross_modal:
            energies = [self._compute_mean_energy(logits, pathways) for logits in branch_logits.values()]
            centered_energies = torch.stack([self.energy_statistics.center(energy) for energy in energies])
            # Without normalization, this term would dominate the clipped gradient norm and shrink the other gradients.
            normalizer = 1.0 if self.settings.as_printed else 1 + self.energy_statistics.mean**2
            losses["cross_modal"] = centered_energies.square().mean(0) / normalizer
        if self.contrast:
            contrastive_loss = self.contrast(pathways, *map(pathways.is_right, branch_logits.values()))
            losses["contrastive"] = self.settings.contrastive_weight * contrastive_loss
        return losses
