import io
import pickle

import pytest
import torch

import runs
import tiny
from hf_debias import Needs


class WeightRejectingPickler(pickle.Pickler):
    def persistent_id(self, value):
        assert not isinstance(value, torch.nn.Module | torch.nn.Parameter), f"the collator holds a {type(value)}"


@pytest.mark.parametrize("backbone", [name for name in tiny.BACKBONES if name not in (*tiny.VARIANTS, "san", "smrl")])
def test_pickled_collator_has_no_weights_and_builds_same_batch(backbone, tmp_path):
    collator = runs.create_trainer(backbone, tmp_path / "run", cache_features=False).model.backbone.collator
    WeightRejectingPickler(buffer := io.BytesIO()).dump(collator)
    arguments = runs.create_ragged_groups(tmp_path), Needs(question=True, vision=True), True
    actual, expected = (
        {name: value for name, value in function(*arguments).items() if name != "needs"}
        for function in (pickle.loads(buffer.getvalue()), collator)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
