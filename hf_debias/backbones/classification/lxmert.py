"""From "LXMERT: Learning Cross-Modality Encoder Representations from Transformers"."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, LxmertModel

from hf_debias.backbones.base import BackboneComponents
from hf_debias.backbones.classification.outputs import Encoding, compute_masked_mean
from hf_debias.backbones.classification.pretrained_classifier import PretrainedClassifierBackbone, create_answer_head
from hf_debias.backbones.pretrained import PretrainedSpec
from hf_debias.errors import UserError, format_option
from hf_debias.features.detector_extractor import DEFAULT_DETECTOR
from hf_debias.features.region_provider import RegionProvider
from hf_debias.pathways import Layout
from hf_debias.processing.batches import TokenRegionInputs
from hf_debias.processing.classifier_collators import TokenRegionCollator
from hf_debias.processing.plain_prompt import PlainPrompt
from hf_debias.processing.token_tree import convert_to_additive_mask


class LxmertBackbone(PretrainedClassifierBackbone[TokenRegionInputs]):
    """LXMERT on region features, with a new answer head.

    Args:
        components: The loaded components.
    """

    spec = PretrainedSpec(
        display_name="LXMERT",
        vision_modules=("encoder.visn_fc", "encoder.r_layers"),
        lora_targets=(
            r"encoder\.(layer\.\d+\.attention\.self|x_layers\.\d+\.(lang_self_att\.self|visual_attention\.att))"
            r"\.(query|key|value)"
        ),
        # The answer does not depend on the vision half of the last cross-modality layer. The others stay frozen too.
        unused_modules=r"encoder\.x_layers\.\d+\.visn_",
        model_class=LxmertModel,
        attention_implementation="eager",
        load_processor=AutoTokenizer.from_pretrained,
        supports_activation_checkpointing=False,
        pretraining_data="VQA v2",
    )
    default_feature_model = DEFAULT_DETECTOR
    saved_option_names = (*PretrainedClassifierBackbone.saved_option_names, "train_visual_projection")
    benefits_from_image_sharing = False
    regions: RegionProvider

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__(components)
        if not isinstance(model := self.pretrained.base_model, LxmertModel):
            raise UserError(f"Pass the LxmertModel inside this {type(model).__name__}: its attribute `lxmert`.")
        if not self.regions.has_boxes:
            raise UserError(
                f"LXMERT needs each region's box, and {self.options.features} has none. Import a TSV instead."
            )
        self.has_pretrained_feature_size = self.regions.feature_size == model.config.visual_feat_dim
        # Imported features of the right size are assumed to be those that LXMERT was pretrained on.
        self.has_pretrained_features = self.has_pretrained_feature_size and not self.regions.extractor
        trains_projection = self.options.train_visual_projection
        self.trains_projection = not self.has_pretrained_features if trains_projection is None else trains_projection

    def get_saved_options(self) -> dict[str, Any]:
        return super().get_saved_options() | {"train_visual_projection": self.trains_projection}

    def build(self) -> None:
        config, answers = self.pretrained.config, self.vocabularies.answers
        prompt = PlainPrompt(self.pretrained.processor)
        self.collator = TokenRegionCollator(answers, prompt, self.regions.loader, config.max_position_embeddings)
        self.classifier = create_answer_head(config.hidden_size, 2 * config.hidden_size, len(answers)).to(self.device)
        if self.trains_projection:
            # The box projection and the layer norms still apply to other features; the feature projection does not.
            self.projection = copy.deepcopy(self.pretrained.base_model.encoder.visn_fc).float().requires_grad_()
            if not self.has_pretrained_features:
                self.projection.visn_fc = nn.Linear(self.regions.feature_size, config.hidden_size, device=self.device)
        elif not self.has_pretrained_feature_size:
            raise UserError(
                f"LXMERT was pretrained on region features of size {config.visual_feat_dim}, and these features "
                f"have {self.regions.feature_size}. Omit {format_option('train_visual_projection', False)}."
            )

    @property
    def layout(self) -> Layout:
        return Layout(self.kind, len(self.vocabularies.answers), *[self.pretrained.config.hidden_size] * 3)

    def encode(self, inputs: TokenRegionInputs) -> Encoding:
        """Run LXMERT's forward pass, with the vision layers once for each image, and keep the unimodal states."""
        model, dtype = self.pretrained.base_model, self.pretrained.dtype
        regions, image_indices = self.regions.get_regions(inputs["regions"]), inputs["regions"]["image_indices"]
        assert regions.boxes is not None
        projection = self.projection if self.trains_projection else model.encoder.visn_fc
        projection_dtype = projection.box_fc.weight.dtype
        image_states = projection(regions.features.to(projection_dtype), regions.boxes.to(projection_dtype)).to(dtype)
        image_mask = convert_to_additive_mask(regions.region_mask[:, None], dtype)
        for layer in model.encoder.r_layers:
            image_states = layer(image_states, image_mask)[0]
        input_ids = inputs["tokens"]["input_ids"]
        text_states = model.embeddings(input_ids, torch.zeros_like(input_ids))
        text_mask = convert_to_additive_mask(inputs["tokens"]["attention_mask"].bool()[:, None], dtype)
        for layer in model.encoder.layer:
            text_states = layer(text_states, text_mask)[0]

        question, vision = text_states[:, 0], compute_masked_mean(image_states, regions.region_mask)[image_indices]
        image_states, image_mask = image_states[image_indices], image_mask[image_indices]
        for layer in model.encoder.x_layers:
            text_states, image_states = layer(text_states, text_mask, image_states, image_mask)
        return Encoding(model.pooler(text_states), question, vision)
