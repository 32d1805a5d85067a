"""Weights files and sharded checkpoints depend on the state dict keys, and optimizer states on their order.

`state_keys.json` lists the keys that released versions saved. Add an entry for a new method; never change one.
"""

import json
from pathlib import Path

import pytest
import torch

from hf_debias.objectives import METHODS

RELEASED_VARIANTS = json.loads(Path(__file__).with_name("state_keys.json").read_text())
parametrize_variants = pytest.mark.parametrize(
    "variant",
    RELEASED_VARIANTS,
    ids=lambda variant: "-".join([variant["method"], variant["kind"], *variant["settings"]]),
)


def test_released_variants_cover_every_method_and_backbone_type():
    expected = {
        (method, backbone_type)
        for method, objective_classes in METHODS.items()
        for objective_class in objective_classes
        for backbone_type in objective_class.backbone_types
    }
    assert {(variant["method"], variant["kind"]) for variant in RELEASED_VARIANTS} == expected


@parametrize_variants
def test_objective_keeps_released_state_keys_in_order(variant, make_objective):
    objective = make_objective(variant["method"], variant["kind"], **variant["settings"])
    assert list(objective.state_dict()) == variant["state_keys"]
    buffers = dict(objective.named_buffers())
    expected_parameters = [key for key in variant["state_keys"] if key not in buffers]
    assert [name for name, _ in objective.named_parameters()] == expected_parameters


@parametrize_variants
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_restores_released_keys(variant, assign, make_objective):
    objective = make_objective(variant["method"], variant["kind"], **variant["settings"])
    saved_state = {key: torch.rand_like(objective.state_dict()[key]) for key in variant["state_keys"]}
    objective.load_state_dict(saved_state, assign=assign)
    torch.testing.assert_close(dict(objective.state_dict()), saved_state, rtol=0, atol=0)
    for prefix, module in objective.named_modules():
        for attribute, key in getattr(module, "state_keys", {}).items():
            if isinstance(value := getattr(module, attribute), torch.Tensor):
                assert value.equal(saved_state[f"{prefix}.{key}".removeprefix(".")])
