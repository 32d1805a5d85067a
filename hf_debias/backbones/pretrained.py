"""The transformers model inside a backbone, with its LoRA adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from hf_debias.backbones.adapters import create_adapter, create_lora_config
from hf_debias.backbones.options import BackboneOptions
from hf_debias.errors import UserError
from hf_debias.serialization.local_paths import resolve_if_local
from hf_debias.serialization.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hf_debias.serialization.weights import check_weight_shapes, read_weights

# The keys under which a merged model's config records its options and its pixel scale.
MERGED_OPTIONS_KEY, MERGED_PIXEL_SCALE_KEY = "hf_debias_options", "hf_debias_pixel_scale"
WEIGHT_SAMPLE_SIZE = 31
# The attention and MLP projections of a Llama-style language model.
DECODER_LORA_TARGETS = r".*\b(language_model|text_model)\..*\.(q|k|v|o|gate|up|down)_proj"


@dataclass(frozen=True, kw_only=True)
class PretrainedSpec:
    """How to load and adapt the models of one family.

    Attributes:
        display_name: The family's name in messages and model cards.
        vision_modules: The names of the modules that are frozen, never quantized, and always in evaluation mode.
        lora_targets: A regular expression over full module names. It must not match in `vision_modules`.
        unused_modules: A regular expression for other modules that must get no adapter, since they do not run.
        output_head: The name of the module that maps hidden states to logits.
        model_class: The class whose `from_pretrained` loads the model.
        architecture: The required entry of `config.architectures`, if other tasks share the model type.
        example_model: The Hub id of a model with that architecture, for the error message.
        attention_implementation: The value of `attn_implementation`.
        load_config: Takes a model's name and the keywords of `from_pretrained`.
        load_processor: Takes the same.
        supports_activation_checkpointing: Whether transformers implements it for this family.
        embeddings_modified_in_place: The modules that add to the output of their word embeddings in place.
        usage_example: Code for the model card, with the fields `repository`, `text` and `max_new_tokens`.
        pretraining_data: The benchmarks that the family was pretrained on, for the model card.
    """

    display_name: str
    vision_modules: tuple[str, ...]
    lora_targets: str = DECODER_LORA_TARGETS
    unused_modules: str | None = None
    output_head: str = "lm_head"
    model_class: Any = AutoModelForImageTextToText
    architecture: str | None = None
    example_model: str | None = None
    attention_implementation: str = "sdpa"
    load_config: Callable[..., Any] = AutoConfig.from_pretrained
    load_processor: Callable[..., Any] = AutoProcessor.from_pretrained
    supports_activation_checkpointing: bool = True
    embeddings_modified_in_place: tuple[str, ...] = ()
    usage_example: str | None = None
    pretraining_data: str | None = None


def sample_weights(model: Any) -> list[float]:
    """Sample frozen weights that identify a model under any name, dtype or quantization.

    Args:
        model: A transformers model.

    Returns:
        Evenly spaced entries of its input embeddings.
    """
    weights = model.get_input_embeddings().weight.detach().flatten()
    return weights[:: len(weights) // WEIGHT_SAMPLE_SIZE + 1].tolist()


def is_same_weight_sample(sample: Sequence[float], expected: Sequence[float]) -> bool:
    """Compare two results of `sample_weights`.

    Args:
        sample: That of the loaded model.
        expected: The recorded one.

    Returns:
        Whether they agree up to the rounding of a 16-bit dtype.
    """
    return len(sample) == len(expected) and np.allclose(sample, expected, rtol=0.02, atol=1e-6)


class PretrainedComponent:
    """A transformers model and its processor. It is not a module, so it adds no prefix to state dict keys.

    Args:
        spec: The family's specification.
        model: The transformers model, or a `PeftModel` around it.
        processor: Its processor or tokenizer. A backbone writes its prompt and image settings into it.
    """

    def __init__(self, spec: PretrainedSpec, model: Any, processor: Any) -> None:
        self.spec, self.model, self.processor = spec, model, processor
        self.name = resolve_if_local(self.base_model.name_or_path)
        self.weight_sample = sample_weights(self.base_model)
        for module in self.base_model.modules():
            # On some CPUs bitsandbytes repacks weights when it first evaluates, after which they cannot train.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False

    @property
    def base_model(self) -> Any:
        """The transformers model, whose layers contain the adapter if there is one."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def config(self) -> Any:
        """The transformers config."""
        return self.base_model.config

    @property
    def revision(self) -> str | None:
        """The Hub commit that the model was loaded from."""
        return getattr(self.base_model, "hub_commit", None)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the frozen language model. Some models keep other parts in fp32."""
        return self.base_model.get_input_embeddings().weight.dtype

    @property
    def is_fine_tuned(self) -> bool:
        """Whether the model has an adapter, or had one merged into it."""
        return isinstance(self.model, PeftModel) or hasattr(self.config, MERGED_OPTIONS_KEY)

    def get_vision_modules(self) -> list[nn.Module]:
        """Return the modules of `spec.vision_modules`."""
        return [self.base_model.get_submodule(name) for name in self.spec.vision_modules]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the fp32 logits [..., vocabulary] of `hidden_states` [..., hidden_size]."""
        return self.base_model.get_submodule(self.spec.output_head)(hidden_states.to(self.dtype)).float()

    def enable_activation_checkpointing(self, **settings: Any) -> None:
        """Call `activation_checkpointing_enable` with `settings`."""
        self.base_model.activation_checkpointing_enable(**settings)
        # That makes the word embeddings leaves of the autograd graph, which must not be modified in place.
        for name in self.spec.embeddings_modified_in_place:
            embeddings = self.base_model.get_submodule(name).get_input_embeddings()
            embeddings.register_forward_hook(lambda _module, _inputs, output: output.clone())

    def attach_adapter(self, options: BackboneOptions, peft_config: Any) -> PeftModel:
        """Add a trainable adapter, or make the existing one trainable.

        Args:
            options: Provides the `lora_*` options.
            peft_config: A `LoraConfig` to use instead, or `None`.

        Returns:
            The new value of `model`.
        """
        spec = self.spec
        if isinstance(self.model, PeftModel):
            if peft_config is not None:
                raise UserError("This model already has an adapter, which training continues. Omit `peft_config`.")
            self.model.set_adapter(self.model.active_adapter)  # makes it trainable
        else:
            config = create_lora_config(
                peft_config, options, spec.lora_targets, spec.vision_modules, spec.unused_modules
            )
            self.model = create_adapter(self.model, config)
        options.check_matches(
            self.get_lora_settings(), "the model's adapter" if peft_config is None else "`peft_config`"
        )
        for name, weight in self.base_model.named_parameters():
            if weight.requires_grad and name.startswith(spec.vision_modules):
                raise UserError(
                    f"The vision modules stay frozen, but the adapter would train {name}. "
                    f"Use target_modules={spec.lora_targets!r}, or leave it unset."
                )
        return self.model

    def get_lora_settings(self) -> dict[str, Any]:
        """Return the adapter's values of the `lora_*` options."""
        config = self.model.active_peft_config
        return {"lora_r": config.r, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}

    def save_adapter(self, directory: Path, state: Mapping[str, Tensor] | None) -> None:
        """Write the adapter and the processor.

        Args:
            directory: The model's directory.
            state: The backbone's gathered state dict, if the weights are sharded.
        """
        if not isinstance(self.model, PeftModel):
            raise UserError("This model has no adapter to save. Train it first.")
        config = self.model.active_peft_config
        config.base_model_name_or_path, config.revision = self.name, self.revision
        model_state = state and {name.removeprefix("model."): value for name, value in state.items()}
        # PEFT also writes a model card that names the base model's local path, or edits an existing one.
        with TemporaryDirectory(dir=directory) as peft_directory:
            self.model.save_pretrained(peft_directory, state_dict=model_state, save_embedding_layers=False)
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                Path(peft_directory, name).replace(directory / name)
        self.processor.save_pretrained(directory)

    def load_adapter_weights(self, directory: Path) -> None:
        """Replace the adapter's weights with those in `directory`."""
        path = directory / ADAPTER_WEIGHTS
        weights = read_weights(path)
        check_weight_shapes(weights, get_peft_model_state_dict(self.model, save_embedding_layers=False), path)
        set_peft_model_state_dict(self.model, weights)
