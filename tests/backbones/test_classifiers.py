import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertModel, LxmertModel

import runs
import tiny
from hf_debias import Needs
from hf_debias.backbones.classification.smrl import CHUNK_SIZE, RANK, BlockFusion
from hf_debias.cli import main
from hf_debias.features.region_store import RegionStore
from runs import assert_close
from tiny import common
from tiny.region_files import create_random_regions, write_region_file


def test_lxmert_output_matches_transformers_before_training(tmp_path):
    directory, store = tiny.get_model_options("lxmert")["model_name_or_path"], tmp_path / "store"
    path = write_region_file(store, "lxmert", create_random_regions(range(3), counts=(3, 6, 4)))
    main(["features", f"--files={path}", f"--output={store}"])
    rows = [
        {
            "image": f"{index % 3}.jpg",
            "image_id": index % 3,
            "question": "Is there a star? " * (1 + index),
            "answer": str(index),
        }
        for index in range(5)
    ]
    trainer = runs.create_trainer({"model_name_or_path": directory, "features": str(store)}, tmp_path / "run", rows)
    backbone = trainer.model.backbone.eval()
    pathways = backbone(
        backbone.collator([[example] for example in trainer.train_examples], Needs(), with_labels=False)
    )

    reference_model, tokenizer, expected = (
        LxmertModel.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
        [],
    )
    for row in rows:
        regions, text_inputs = (
            RegionStore(store).get(str(row["image_id"])),
            tokenizer(row["question"], return_tensors="pt"),
        )
        output = reference_model(
            **text_inputs, visual_feats=regions["features"][None], visual_pos=regions["boxes"][None]
        )
        expected.append(output.pooled_output)
    assert_close(pathways.joint.hidden, torch.cat(expected))


def test_lxmert_trains_copy_of_visual_projection_on_extracted_features(tmp_path):
    trainer = runs.create_trainer("lxmert", tmp_path)
    initial_state = {
        name: value.clone() for name, value in trainer.model.backbone.state_dict().items() if "visn_fc" in name
    }
    trainer.train()
    trained_state = trainer.model.backbone.state_dict()
    changed_names = {name for name in initial_state if not torch.equal(initial_state[name], trained_state[name])}
    assert changed_names == {name for name in initial_state if name.startswith("projection.")} != set()


@pytest.mark.parametrize("family", tiny.CLASSIFIERS)
def test_unimodal_branch_depends_only_on_its_modality(family, tmp_path):
    backbone = runs.create_trainer(family, tmp_path, method="cfvqa").model.backbone.eval()
    backbone.add_branches(needs := Needs(question=True, vision=True))
    (first, same_image, _), (same_text,), _ = runs.create_ragged_groups(tmp_path)
    same_text.text = first.text
    pathways = backbone(backbone.collator([[first, same_image], [same_text]], needs, with_labels=False))
    for branch, equal_index, different_index in ((pathways.question, 2, 1), (pathways.vision, 1, 2)):
        assert_close(branch.hidden[0], branch.hidden[equal_index])
        assert not torch.allclose(branch.hidden[0], branch.hidden[different_index], atol=1e-3)


def test_block_fusion_matches_reference_formula():
    torch.manual_seed(0)
    fusion, question, regions = BlockFusion(6, 7, chunk_count=2, output_size=5), torch.randn(3, 6), torch.randn(3, 4, 7)
    chunks = []
    for index in range(2):
        projections = [
            (inputs.split(CHUNK_SIZE, -1)[index] @ maps[index, :-1].flatten(1)).unflatten(-1, (RANK, -1))
            + maps[index, -1]
            for inputs, maps in (
                (fusion.question_input(question)[:, None], fusion.question_maps),
                (fusion.region_input(regions), fusion.region_maps),
            )
        ]
        products = (projections[0] * projections[1]).sum(-2)
        roots = products.sign() * products.abs().sqrt()
        chunks.append(roots / roots.norm(dim=-1, keepdim=True))
    # `BlockFusion` smooths the signed square root at zero, hence `atol`.
    torch.testing.assert_close(fusion(question, regions), fusion.output(torch.cat(chunks, -1)), rtol=0, atol=2e-3)


@pytest.mark.parametrize("family", tiny.FROM_SCRATCH)
def test_from_scratch_model_initializes_pretrained_word_embeddings_and_trains_all_weights(family, tmp_path):
    tokenizer = common.create_word_piece_tokenizer()
    text_model = BertModel(BertConfig(**common.TEXT_CONFIG, vocab_size=len(tokenizer)))
    common.save_model(tmp_path / "words", text_model, tokenizer)
    backbone = runs.create_trainer(family, tmp_path / "run", word_embeddings=str(tmp_path / "words")).model.backbone
    embeddings = text_model.get_input_embeddings().weight
    for word in ("what", "color"):
        expected = (embeddings[tokenizer.vocab[word]] - embeddings.mean(0)) / (embeddings - embeddings.mean(0)).std()
        torch.testing.assert_close(
            backbone.embedding.weight[backbone.vocabularies.words.word_ids[word]], expected, rtol=0.02, atol=0
        )
    assert all(weight.requires_grad for weight in backbone.parameters())


def test_collator_stacks_cached_regions_into_one_tensor(tmp_path):
    """Each tensor from a DataLoader worker holds a file descriptor. A tensor per image would exceed their limit."""
    trainer = runs.train_model("updn", tmp_path, num_train_epochs=1)
    batch = trainer.model.backbone.collator(
        [[example] for example in trainer.train_examples], Needs(), with_labels=False
    )
    regions = batch["inputs"]["regions"]["images"]
    assert isinstance(regions, dict)
    assert len(regions["features"]) == len({example.image for example in trainer.train_examples})
