"""Tests that download published weights. They require HF_DEBIAS_TEST_WEIGHTS=1."""

import os

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, BlipForQuestionAnswering

from hf_debias import VQAModel, load_vqa
from hf_debias.backbones.classification.word_embeddings import initialize_word_embeddings
from hf_debias.backbones.options import BackboneOptions
from hf_debias.cli import main
from hf_debias.features.region_store import RegionStore
from hf_debias.processing.vocabularies import WordVocabulary
from runs import write_jsonl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("HF_DEBIAS_TEST_WEIGHTS"), reason="HF_DEBIAS_TEST_WEIGHTS is not set"),
]
BLIP = "Salesforce/blip-vqa-base"


@pytest.fixture
def vqa_sample(outside_data):
    (table,) = load_vqa(outside_data / "vqa_v2_sample").values()
    return table


def test_blip_batched_answers_match_unbatched_transformers_answers(vqa_sample):
    model = VQAModel.from_pretrained(BLIP, device="cpu", cache_features=False)
    answers = [row["answer"] for row in model.predict_dataset(vqa_sample)]
    reference_model, processor = BlipForQuestionAnswering.from_pretrained(BLIP), AutoProcessor.from_pretrained(BLIP)
    expected = []
    for row in vqa_sample:
        inputs = processor(images=Image.open(row["image"]), text=row["question"], return_tensors="pt")
        expected.append(
            model.backbone.collator.prompt.decode(reference_model.generate(**inputs, max_new_tokens=32)[0, 1:])
        )
    assert len(expected) == 122
    assert answers == expected


def test_detr_regions_have_bottom_up_feature_size(vqa_sample, tmp_path):
    main(
        [
            "features",
            f"--dataset={write_jsonl(vqa_sample.select([0]), tmp_path / 'one.jsonl')}",
            f"--output={tmp_path}/s",
        ]
    )
    regions = RegionStore(tmp_path / "s").get(load_vqa(tmp_path / "one.jsonl")["train"][0]["image_id"])
    region_count, feature_size = regions["features"].shape
    assert (1 < region_count <= 36, feature_size) == (True, 2048)
    assert (regions["boxes"][:, 2:] > regions["boxes"][:, :2]).all()
    assert len(regions["features"].unique(dim=0)) == region_count


def test_default_word_embeddings_pair_related_words():
    vocabulary = WordVocabulary(["dog", "puppy", "red", "blue"])
    embeddings = torch.nn.functional.normalize(initialize_word_embeddings(vocabulary, BackboneOptions())[-4:])
    assert (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1).tolist() == [1, 0, 3, 2]
