"""The registry of named benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from datasets import DatasetDict

from hf_debias.data.benchmarks.radiology import load_vqa_rad, load_vqa_rad_cp
from hf_debias.data.benchmarks.shortcut_sets import load_vqa_ce, load_vqa_vs
from hf_debias.data.benchmarks.vqa import load_vqa_release
from hf_debias.data.benchmarks.vqa_cp import load_vqa_cp
from hf_debias.data.loading.options import ReadOptions


@dataclass(frozen=True)
class Benchmark:
    """A named benchmark.

    Attributes:
        load: Loads its splits. The split that papers report is always named `test`, so that it is never used for
            checkpoint selection.
        protocol: The name of its scoring protocol.
    """

    load: Callable[[ReadOptions], DatasetDict]
    protocol: str


BENCHMARKS = {
    "vqa-v1": Benchmark(partial(load_vqa_release, 1), "official"),
    "vqa-v2": Benchmark(partial(load_vqa_release, 2), "official"),
    "vqa-cp-v1": Benchmark(partial(load_vqa_cp, 1), "official"),
    "vqa-cp-v2": Benchmark(partial(load_vqa_cp, 2), "official"),
    "vqa-ce": Benchmark(load_vqa_ce, "vqa-ce"),
    "vqa-vs": Benchmark(load_vqa_vs, "vqa-vs"),
    "vqa-rad": Benchmark(load_vqa_rad, "plain"),
    "vqa-rad-cp": Benchmark(load_vqa_rad_cp, "plain"),
}
