import pytest
import torch

from hf_debias.objectives import create_settings, get_objective_class
from hf_debias.pathways import Branch, Labels, Layout, Pathways

CLASS_COUNT, HIDDEN_SIZE = 6, 8


@pytest.fixture
def make_pathways():
    """A factory of random `Pathways`. For a generator, question i has i % 2 + 1 answer tokens and a stop token."""

    def create_pathways(backbone_type="classifier", question_count=5, logit_scale=1.0):
        torch.manual_seed(1)
        is_generator = backbone_type == "generator"
        slot_counts = [index % 2 + 2 if is_generator else 1 for index in range(question_count)]
        question_indices = torch.arange(question_count).repeat_interleave(torch.tensor(slot_counts))
        is_stop = torch.tensor(
            [is_generator and index == slot_count - 1 for slot_count in slot_counts for index in range(slot_count)]
        )
        layer = torch.nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

        def compute_logits(hidden_states):
            logits = layer(hidden_states)
            return logits if logit_scale == 1 else logit_scale * (1e3 * logits).tanh()

        joint, question, vision = (
            Branch(hidden_states, compute_logits(hidden_states))
            for hidden_states in torch.randn(3, len(question_indices), HIDDEN_SIZE, requires_grad=True)
        )
        label_ids = torch.randint(CLASS_COUNT, question_indices.shape)
        labels = Labels(label_ids, None if is_generator else torch.eye(CLASS_COUNT)[label_ids])
        prior = (3 * torch.randn(len(question_indices), CLASS_COUNT)).softmax(-1)
        seeds = [(0, 0, index) for index in range(question_count)]
        return Pathways(
            joint,
            compute_logits,
            question_indices,
            is_stop,
            question_count,
            labels,
            question,
            vision,
            prior,
            1.0,
            seeds,
        )

    return create_pathways


@pytest.fixture
def make_objective():
    """A factory of seeded objectives for the outputs of `make_pathways`."""

    def create_objective(method, backbone_type="classifier", **values):
        torch.manual_seed(2)
        settings = create_settings(method, values)
        layout = Layout(backbone_type, CLASS_COUNT, *[HIDDEN_SIZE] * 3)
        return get_objective_class(method, backbone_type, settings)(settings, layout)

    return create_objective
