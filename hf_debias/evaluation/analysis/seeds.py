"""Derives run names from file paths, and groups the runs that differ only in their seed."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from hf_debias.evaluation.scoring.runs import Run

_SEED_PATTERN = re.compile(r"(?:^|[-_./ ])(?:seed|s)[-_=]?\d+(?=$|[-_./ ])", re.IGNORECASE)
_NUMERIC_SUFFIX_PATTERN = re.compile(r"[-_./ ]?\d+$")


def get_distinct_names(paths: Sequence[Path]) -> list[str]:
    """Strip the suffixes, and the leading and trailing components that all paths have in common.

    Args:
        paths: Files such as `runs/sft/scores.json` and `runs/augi/scores.json`.

    Returns:
        One name per path, such as `sft` and `augi`.
    """
    component_lists = [list(path.resolve().with_suffix("").parts) for path in paths]
    for end_index in (0, -1):
        while (
            all(len(components) > 1 for components in component_lists)
            and len({components[end_index] for components in component_lists}) == 1
        ):
            for components in component_lists:
                del components[end_index]
    return ["/".join(components) for components in component_lists]


def group_by_seed(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group the runs that have the same method and settings, and whose names differ only in a seed.

    A numeric suffix, as in `augi-1`, is treated as a seed only if training recorded different seeds.

    Args:
        runs: Runs with distinct names.

    Returns:
        The runs of each group, keyed by their name without the seed. An ungrouped run keeps its name.
    """
    candidate_groups = defaultdict(list)
    for run in runs:
        info = run.info
        stem = _SEED_PATTERN.sub("", info.name)
        if stem == info.name and info.seed is not None:
            stem = _NUMERIC_SUFFIX_PATTERN.sub("", stem)
        stem = stem.strip("-_./ ") or info.method or "runs"
        candidate_groups[stem, info.method, json.dumps(info.settings, sort_keys=True)].append(run)

    stem_counts = Counter(stem for stem, _, _ in candidate_groups)
    groups: dict[str, list[Run]] = {}
    for (stem, _, _), members in candidate_groups.items():
        seeds = [run.info.seed for run in members if run.info.seed is not None]
        if len(members) > 1 and len(set(seeds)) == len(seeds) and stem_counts[stem] == 1:
            groups[stem] = members
        else:
            groups |= {run.info.name: [run] for run in members}
    return groups
