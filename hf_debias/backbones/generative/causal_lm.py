"""Decoder-only models that read an image as tokens before the question."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hf_debias.backbones.base import AnswersAndMetrics, Backbone, BackboneComponents, Scorer
from hf_debias.backbones.generative.decoding import create_pathways, decode_greedily
from hf_debias.backbones.pretrained import PretrainedComponent
from hf_debias.backbones.vision import create_image_encoder, encode_pixel_values
from hf_debias.errors import UserError
from hf_debias.features.image_encoder import ImageEncoder, Tensors
from hf_debias.pathways import Branch, Layout, Pathways
from hf_debias.processing.batches import CausalLMBatch, TreeInputs
from hf_debias.processing.causal_lm_collator import CausalLMCollator, PositionFunction, get_depth_positions
from hf_debias.processing.chat_prompt import ChatPrompt
from hf_debias.processing.prompt import Prompt
from hf_debias.processing.token_tree import build_tree_mask, convert_to_additive_mask

CHAT_USAGE_EXAMPLE = """\
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained({repository!r})
model = AutoModelForImageTextToText.from_pretrained({repository!r}, dtype="float32")
content = [{{"type": "image"}}, {{"type": "text", "text": "What color is the banana?"}}]
prompt = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
inputs = processor(text=prompt, images=[Image.open("photo.jpg")], return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False)
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())"""


def preprocess_with_placeholders(processor: Any, image: Image) -> Tensors:
    """Preprocess an image for a model whose processor expands an image token.

    Args:
        processor: The model's processor.
        image: An RGB image.

    Returns:
        `pixel_values`, and `span`: the ids that the image token expands to.
    """
    inputs = processor(images=[image], text=str(processor.image_token), add_special_tokens=False, return_tensors="pt")
    return {"span": inputs["input_ids"][0], "pixel_values": inputs["pixel_values"]}


class CausalLMBackbone(Backbone[CausalLMBatch]):
    """Runs all questions of an image as one token tree. A subclass sets `spec` and implements `configure_images`.

    Args:
        components: The loaded components.

    Attributes:
        default_prompt: The user's turn, containing `{question}`.
    """

    kind = "generator"
    saved_option_names: ClassVar[tuple[str, ...]] = ("load_in_4bit", "prompt", "max_new_tokens", "system_prompt")
    default_prompt: ClassVar[str] = "{question}\nAnswer the question using a single word or phrase."
    pretrained: PretrainedComponent
    image_encoder: ImageEncoder
    collator: CausalLMCollator

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__(components)
        if self.language_model.config._attn_implementation not in ("sdpa", "eager"):
            raise UserError("Shared images need an attention mask: load the model with attn_implementation='sdpa'.")
        self.image_token_id = self.pretrained.config.image_token_id
        image_token_count = self.configure_images()
        prompt = self.create_prompt()
        self.image_encoder = self.create_image_encoder()
        self.collator = CausalLMCollator(
            prompt,
            self.image_encoder.loader,
            self.options.max_new_tokens,
            image_token_count,
            self.get_max_sequence_length(),
            self.create_position_function(),
        )

    # What a family overrides.

    @abstractmethod
    def configure_images(self) -> int:
        """Write the image options into the processor, and return the maximum number of tokens in an image."""

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        return {"prompt": cls.default_prompt}

    @property
    def language_model(self) -> Any:
        """The decoder, without its output head."""
        return self.pretrained.base_model.model.language_model

    def get_stop_token_ids(self) -> list[int]:
        """Return the ids that end an answer."""
        prompt, configured_ids = self.collator.prompt, self.pretrained.base_model.generation_config.eos_token_id
        return (
            np.append(configured_ids or [], [prompt.stop_token_id, prompt.tokenizer.eos_token_id]).astype(int).tolist()
        )

    def get_max_sequence_length(self) -> int | None:
        """Return the model's limit on a sequence, if it has a hard one."""
        return None

    def create_prompt(self) -> Prompt:
        """Return the object that converts questions and answers to token ids."""
        processor, options = self.pretrained.processor, self.options
        if not processor.chat_template:
            raise UserError(f"The processor of {self.pretrained.name} has no chat template.")
        return ChatPrompt(processor, str(processor.image_token), options.prompt or "", options.system_prompt)

    def create_image_encoder(self) -> ImageEncoder:
        """Return the image encoder. Its loader must give `span`, as `preprocess_with_placeholders` does."""
        preprocess = partial(preprocess_with_placeholders, self.pretrained.processor)
        return create_image_encoder(self, preprocess, self.encode_images, self.get_image_settings())

    def create_position_function(self) -> PositionFunction:
        """Return a picklable function like `get_depth_positions`. It must not refer to the model."""
        return get_depth_positions

    def get_image_settings(self) -> object:
        """Return what the image features depend on, besides the vision modules and the image processor."""
        return None

    def compute_image_features(self, pixel_values: Tensor) -> Any:
        """Return the embeddings of each image's tokens."""
        return self.pretrained.base_model.model.get_image_features(pixel_values=pixel_values).pooler_output

    def encode_images(self, images: list[Tensors]) -> list[Tensors]:
        """Return each of the preprocessed `images` with `features` in place of its pixels."""
        return encode_pixel_values(self.compute_image_features, images, self.pretrained.dtype)

    def get_extra_inputs(self, input_ids: Tensor, images: list[Tensors]) -> dict[str, Any]:
        """Return the keywords that the language model needs of `images`, besides their tokens' embeddings."""
        return {}

    # What all families share.

    @property
    def layout(self) -> Layout:
        config = self.language_model.config
        return Layout(self.kind, config.vocab_size, *[config.hidden_size] * 3)

    def get_shardable_layer_names(self) -> list[str]:
        return sorted({type(layer).__name__ for layer in getattr(self.language_model, "layers", ())})

    def forward(self, batch: CausalLMBatch) -> Pathways:
        inputs = batch["multimodal_inputs"]
        hidden_states = self._run_trees(inputs, self.image_encoder.encode(batch["images"], self.device))
        joint = self._select_branch(hidden_states, inputs["answer_positions"])
        pathways = create_pathways(joint, self.pretrained.compute_logits, batch["labels"], batch["question_count"])
        with torch.set_grad_enabled(torch.is_grad_enabled() and batch["unimodal_gradient"]):
            if (vision_positions := batch["vision_positions"]) is not None:
                pathways.vision_branch = self._select_branch(hidden_states, vision_positions)
            if question_inputs := batch["question_only_inputs"]:
                question_states = self._run_trees(question_inputs, [])
                pathways.question_branch = self._select_branch(question_states, question_inputs["answer_positions"])
        return pathways

    def generate_answers(self, batch: CausalLMBatch, scorer: Scorer) -> AnswersAndMetrics:
        inputs, cache = batch["multimodal_inputs"], DynamicCache()
        row_indices, leaf_indices = inputs["answer_positions"]
        hidden_states = self._run_trees(inputs, self.image_encoder.encode(batch["images"], self.device), cache)

        # Each step appends one token for each question of a row. It attends to that question's prompt and answer.
        question_counts = row_indices.bincount().tolist()
        column_indices = torch.cat([torch.arange(count, device=self.device) for count in question_counts])
        leaves = pad_sequence(list(leaf_indices.split(question_counts)), batch_first=True)
        mask = build_tree_mask(inputs["subtree_ends"], leaves)
        step_mask = torch.eye(leaves.shape[1], dtype=torch.bool, device=self.device).expand(len(leaves), -1, -1)
        position_ids = inputs["position_ids"].gather(-1, leaves.expand(*inputs["position_ids"].shape[:-1], -1))

        def run_step(token_ids: Tensor) -> Tensor:
            nonlocal mask, position_ids
            mask, position_ids = torch.cat([mask, step_mask], -1), position_ids + 1
            input_ids = torch.zeros_like(leaves).index_put((row_indices, column_indices), token_ids)
            return self._run_language_model(input_ids, mask, position_ids, [], cache)[row_indices, column_indices]

        return decode_greedily(
            hidden_states[row_indices, leaf_indices],
            run_step,
            self.pretrained.compute_logits,
            self.collator.prompt.decode,
            self.get_stop_token_ids(),
            self.collator.max_answer_length,
            scorer,
        )

    def _run_language_model(
        self, input_ids: Tensor, mask: Tensor, position_ids: Tensor, images: list[Tensors], cache: Any
    ) -> Tensor:
        """Return the last hidden states. `images` has one entry for each row, or none if the rows have no image."""
        embeddings = self.pretrained.base_model.get_input_embeddings()(input_ids)
        if images:
            features = torch.cat([image["features"] for image in images]).to(embeddings.dtype)
            embeddings = embeddings.index_put((input_ids == self.image_token_id,), features)
        return self.language_model(
            inputs_embeds=embeddings,
            attention_mask=convert_to_additive_mask(mask, embeddings.dtype),
            position_ids=position_ids,
            cache=cache,
            use_cache=cache is not None,
            **self.get_extra_inputs(input_ids, images),
        ).last_hidden_state

    def _run_trees(self, inputs: TreeInputs, images: list[Tensors], cache: Any = None) -> Tensor:
        nodes = torch.arange(inputs["input_ids"].shape[1], device=self.device)
        mask = build_tree_mask(inputs["subtree_ends"], nodes[None])
        return self._run_language_model(inputs["input_ids"], mask, inputs["position_ids"], images, cache)

    def _select_branch(self, hidden_states: Tensor, positions: Tensor) -> Branch:
        selected_states = hidden_states[positions[0], positions[1]]
        return Branch(selected_states.float(), self.pretrained.compute_logits(selected_states))
