import weakref

import pytest
import torch

import runs
from hf_debias import Needs
from hf_debias.backbones.generative.decoding import decode_greedily
from hf_debias.data.examples import VQAExample


def test_decode_greedily_releases_logits_of_earlier_steps():
    references, live_counts = [], []

    def compute_logits(hidden_states):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(logits := torch.arange(50.0).repeat(len(hidden_states), 1)))
        return logits

    hidden_states = torch.zeros(3, 4)
    answers, _ = decode_greedily(
        hidden_states, lambda _: hidden_states, compute_logits, str, [0], 100, lambda step: step.joint.logits
    )
    assert [(answer, answer.truncated) for answer in answers] == [(str([49] * 100), True)] * 3
    assert max(live_counts) == 1


def test_decoded_gate_and_confidence_equal_those_of_teacher_forcing(tmp_path):
    rows = [row | {"answers": ["dark purple"]} for row in runs.get_scenes()["train"]]
    trainer = runs.train_model("llava", tmp_path, rows, method="augi", learning_rate=0.03, num_train_epochs=10)
    model, row = trainer.model, rows[0]
    answer = model.predict(row["image"], row["question"])
    assert answer == "dark purple"

    with torch.no_grad():
        batch = trainer.collator([[VQAExample(row["image"], row["question"], answer=answer)]], Needs())
        pathways = model(batch, "pathways")
        gate = model.objective.gates(pathways, model.objective.compute_uncertainty(pathways))["joint"]
    log_probability = pathways.gather_label_values(pathways.joint.logits.log_softmax(-1)).sum()
    assert answer.details == {"gate": pytest.approx(gate.item(), rel=1e-3)}
    assert answer.confidence == pytest.approx(log_probability.exp().item(), rel=1e-3)
