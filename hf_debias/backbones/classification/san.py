"""From "Stacked Attention Networks for Image Question Answering"."""

from torch import Tensor, nn

from hf_debias.backbones.classification.outputs import Encoding, compute_masked_mean
from hf_debias.backbones.classification.region_classifier import RegionClassifierBackbone
from hf_debias.features.region_provider import Regions
from hf_debias.pathways import Layout

ATTENTION_LAYER_COUNT = 2


class AdditiveAttention(nn.Module):
    """Computes the attention weights of a query over regions.

    Args:
        feature_size: The size of a query and of a region.
        hidden_size: The size of their projections.
    """

    def __init__(self, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.region_key = nn.Linear(feature_size, hidden_size, bias=False)
        self.query_key = nn.Linear(feature_size, hidden_size)
        self.score = nn.Sequential(nn.Tanh(), nn.Dropout(0.5), nn.Linear(hidden_size, 1, bias=False))

    def forward(self, query: Tensor, regions: Regions) -> Tensor:
        scores = self.score(self.region_key(regions.features) + self.query_key(query)[:, None])
        return regions.mask_padding(scores).softmax(1)


class SanBackbone(RegionClassifierBackbone):
    """Each attention layer adds its result to the query of the next."""

    display_name = "SAN"

    def build(self) -> None:
        hidden_size, feature_size = self.options.hidden_size, self.regions.feature_size
        self.first_query = nn.Sequential(nn.Linear(hidden_size, feature_size), nn.ReLU())
        attention_size = max(hidden_size // 2, 1)
        self.hops = nn.ModuleList(AdditiveAttention(feature_size, attention_size) for _ in range(ATTENTION_LAYER_COUNT))
        self.classifier = nn.Sequential(
            nn.Linear(feature_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(hidden_size, len(self.vocabularies.answers)),
        )

    @property
    def layout(self) -> Layout:
        feature_size = self.regions.feature_size
        return Layout(self.kind, len(self.vocabularies.answers), feature_size, self.options.hidden_size, feature_size)

    def fuse(self, question: Tensor, regions: Regions) -> Encoding:
        query = self.first_query(question)
        for attention in self.hops:
            weights = attention(query, regions)
            query = query + (weights * regions.features).sum(1)
        vision = compute_masked_mean(regions.features, regions.region_mask)
        return Encoding(query, question, vision, regions.get_attended_boxes(weights))
