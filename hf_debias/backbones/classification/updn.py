"""From "Bottom-Up and Top-Down Attention for Image Captioning and Visual Question Answering"."""

from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from hf_debias.backbones.classification.outputs import Encoding, compute_masked_mean
from hf_debias.backbones.classification.region_classifier import RegionClassifierBackbone
from hf_debias.features.region_provider import Regions
from hf_debias.pathways import Layout


class UpDnBackbone(RegionClassifierBackbone):
    """The question attends to the regions once, and the two results are multiplied."""

    def build(self) -> None:
        hidden_size, feature_size = self.options.hidden_size, self.regions.feature_size
        self.region_key = _create_relu_layer(feature_size, hidden_size)
        self.question_key = _create_relu_layer(hidden_size, hidden_size)
        self.attention = nn.Sequential(nn.Dropout(0.2), _create_linear(hidden_size, 1, bias=False))
        self.region_value = _create_relu_layer(feature_size, hidden_size)
        self.question_value = _create_relu_layer(hidden_size, hidden_size)
        self.classifier = nn.Sequential(
            _create_relu_layer(hidden_size, 2 * hidden_size),
            nn.Dropout(0.5),
            _create_linear(2 * hidden_size, len(self.vocabularies.answers)),
        )

    @property
    def layout(self) -> Layout:
        hidden_size = self.options.hidden_size
        return Layout(self.kind, len(self.vocabularies.answers), hidden_size, hidden_size, self.regions.feature_size)

    def fuse(self, question: Tensor, regions: Regions) -> Encoding:
        scores = self.attention(self.region_key(regions.features) * self.question_key(question)[:, None])
        weights = regions.mask_padding(scores).softmax(1)
        joint = self.region_value((weights * regions.features).sum(1)) * self.question_value(question)
        vision = compute_masked_mean(regions.features, regions.region_mask)
        return Encoding(joint, question, vision, regions.get_attended_boxes(weights))


def _create_linear(input_size: int, output_size: int, bias: bool = True) -> nn.Module:
    return weight_norm(nn.Linear(input_size, output_size, bias), dim=None)  # type: ignore[arg-type]


def _create_relu_layer(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(_create_linear(input_size, output_size), nn.ReLU())
