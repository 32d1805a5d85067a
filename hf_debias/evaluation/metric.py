"""VQA accuracy for the `evaluate` library: `VQAAccuracy()`, or `evaluate.load` with the path of this file."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate


class VQAAccuracy(evaluate.Metric):
    """VQA accuracy in percent, of one prediction per question against that question's reference answers."""

    def _info(self) -> evaluate.MetricInfo:
        string_feature = datasets.Value("string")
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="VQA: Visual Question Answering (ICCV 2015)",
            inputs_description=(
                "predictions: one answer per question. references: one answer, or a list of answers, per question. "
                "protocol: plain, official or vqa-vs. normalize_predictions: normalize them as for the VQA server. "
                "question_types, answer_types: optional labels, for accuracy by type."
            ),
            features=[
                datasets.Features({"predictions": string_feature, "references": datasets.List(string_feature)}),
                datasets.Features({"predictions": string_feature, "references": string_feature}),
            ],
        )

    def _compute(
        self,
        predictions: Sequence[str],
        references: Sequence[str | list[str]],
        protocol: str = "plain",
        normalize_predictions: bool = False,
        question_types: Sequence[str] | None = None,
        answer_types: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        # `evaluate.load` runs a copy of this file, so imports must be absolute.
        from hf_debias.errors import UserError
        from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol
        from hf_debias.evaluation.statistics import compute_percentage_by_label, convert_to_percentage

        if None in predictions:
            raise UserError(
                "`predictions` contains None. A failed prediction is not scored as incorrect: regenerate it."
            )
        reference_lists = [[reference] if isinstance(reference, str) else reference for reference in references]
        scorer = AnswerScorer(reference_lists, ScoringProtocol(protocol, normalize_predictions))
        scores = scorer.score_answers(list(predictions))
        metrics: dict[str, Any] = {"accuracy": convert_to_percentage(scores.mean())}
        for name, labels in {"question_type": question_types, "answer_type": answer_types}.items():
            if labels is not None:
                if len(labels) != len(scores):
                    raise UserError(
                        f"`{name}s` has {len(labels)} labels for {len(scores)} questions. Pass one label per question."
                    )
                metrics[f"per_{name}"] = compute_percentage_by_label(scores, labels)
        return metrics
