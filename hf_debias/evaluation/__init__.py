"""Scores predictions, or a function that returns them, and measures whether they depend on the image."""

from hf_debias.evaluation.analysis.audit import audit_dataset, audit_model
from hf_debias.evaluation.analysis.comparison import compare_runs
from hf_debias.evaluation.analysis.summary import evaluate_vqa, summarize
from hf_debias.evaluation.report import write_audit_report, write_comparison_report, write_run_report
from hf_debias.evaluation.scores_file import write_scores
from hf_debias.evaluation.scoring.protocols import soft_scores
from hf_debias.evaluation.scoring.run_info import RunInfo
from hf_debias.evaluation.scoring.runs import Run, score_run
from hf_debias.evaluation.scoring.train_overlap import question_keys

__all__ = [
    "Run",
    "RunInfo",
    "audit_dataset",
    "audit_model",
    "compare_runs",
    "evaluate_vqa",
    "question_keys",
    "score_run",
    "soft_scores",
    "summarize",
    "write_audit_report",
    "write_comparison_report",
    "write_run_report",
    "write_scores",
]
