"""Converts each scheduled optimizer step to the micro-batches of one process."""

import math
import multiprocessing
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, Dataset, get_worker_info

from hf_debias.data.examples import VQAExample
from hf_debias.errors import UserError
from hf_debias.pathways import BackboneType, Needs
from hf_debias.processing.micro_batching import MicroBatch, MicroBatchPlanner
from hf_debias.training.checkpointing.interruption import SignalCheckpointCallback
from hf_debias.training.config import DebiasConfig
from hf_debias.training.sampling.collator import DataCollator, TrainingCollator
from hf_debias.training.sampling.schedule import Indices
from hf_debias.training.sampling.transform import RowTransform
from hf_debias.training.sampling.worker_signals import block_signals_for_workers, ignore_launcher_signals

ALIGNMENT_BYTES = 64


class CollatedMicroBatch(TypedDict):
    """One forward pass."""

    inputs: Any  # the result of `data_collator`
    question_count: int  # 0 for padding, which keeps the number of forward passes equal in all processes


class StepInputs(TypedDict):
    """One process's part of an optimizer step."""

    micro_batches: list[CollatedMicroBatch]
    question_count: int  # over all processes


def plan_rank_micro_batches(
    planner: MicroBatchPlanner, examples: Sequence[VQAExample], world_size: int, micro_batch_size: int
) -> list[list[MicroBatch]]:
    """Partition a step across ranks.

    Args:
        planner: The model's planner.
        examples: The step's examples.
        world_size: The number of ranks.
        micro_batch_size: The maximum number of questions in a micro-batch of several images.

    Returns:
        Each rank's micro-batches, which may be empty. All ranks have the same number of them, because sharded weights
        are gathered in every forward pass.
    """
    batches_by_rank = [
        planner.create_micro_batches(groups, micro_batch_size)
        for groups in planner.partition_groups(planner.group_by_image(examples), world_size)
    ]
    batch_count = max(map(len, batches_by_rank))
    for batches in batches_by_rank:
        while len(batches) < batch_count:
            batches.sort(key=len)
            batches.append([batches[-1].pop()] if batches and len(batches[-1]) > 1 else [])
    return batches_by_rank


@dataclass(eq=False, repr=False)
class StepDataset(Dataset[StepInputs]):
    """Maps a step index to this process's inputs. It is sent to loader workers, and refers to no model or config.

    Attributes:
        steps: The example indices of each planned step. A curriculum extends this list.
        step_count: The length of the run.
        examples: The labeled training examples.
        transform: The transform of the training data, or `None`.
        backbone_type: Determines the labels of transformed examples.
        planner: Partitions a step.
        collator: Builds the default inputs.
        data_collator: The trainer's `data_collator`.
        needs: The outputs that the objective reads.
        micro_batch_size: The maximum number of questions in a micro-batch of several images.
        rank: This process's index.
        world_size: The number of processes.
    """

    steps: list[Indices]
    step_count: int
    examples: Sequence[VQAExample]
    transform: RowTransform | None
    backbone_type: BackboneType
    planner: MicroBatchPlanner
    collator: TrainingCollator
    data_collator: DataCollator
    needs: Needs
    micro_batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return len(self.examples)  # `Trainer` reads it as the number of examples

    def __getitem__(self, step: int) -> StepInputs:
        examples = [self.examples[index] for index in self.steps[step]]
        micro_batches = plan_rank_micro_batches(self.planner, examples, self.world_size, self.micro_batch_size)
        return {
            "question_count": len(examples),
            "micro_batches": [
                {"inputs": self._collate(groups or [examples[:1]], step), "question_count": sum(map(len, groups))}
                for groups in micro_batches[self.rank]
            ],
        }

    def _collate(self, groups: MicroBatch, step: int) -> Any:
        if self.transform:
            examples = [example for group in groups for example in group]
            groups = [[example] for example in self.transform(examples, self.backbone_type, (self.collator.seed, step))]
        return self.data_collator(groups, self.collator.bind(self.needs, step, (step + 0.5) / self.step_count))


class StepLoader:
    """Iterates from the current step to the end of its epoch, so a resumed run skips no batches.

    Args:
        dataset: Loads a step.
        args: Gives the `dataloader_*` settings.
        steps_per_epoch: The length of an epoch.
        get_current_step: Returns the number of completed steps.
        extend_schedule: Called when no planned step remains, as after a curriculum's warm-up.
        interruption: Notified before each step is planned or loaded.
    """

    def __init__(
        self,
        dataset: StepDataset,
        args: DebiasConfig,
        steps_per_epoch: int,
        get_current_step: Callable[[], int],
        extend_schedule: Callable[[], None],
        interruption: SignalCheckpointCallback,
    ) -> None:
        self.dataset, self.args, self.steps_per_epoch = dataset, args, steps_per_epoch
        self.get_current_step, self.extend_schedule, self.interruption = get_current_step, extend_schedule, interruption
        self._iterator: Iterator[StepInputs] = iter(())
        self._remaining_steps = range(0)

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[StepInputs]:
        first_step = self.get_current_step()
        epoch_end = min((first_step // len(self) + 1) * len(self), self.dataset.step_count)
        for step in range(first_step, epoch_end):
            self.interruption.begin_step()
            if step >= len(self.dataset.steps):
                self.extend_schedule()
            if not self._remaining_steps or self._remaining_steps[0] != step:
                end = self.dataset.step_count if self.args.dataloader_persistent_workers else epoch_end
                self._start(range(step, min(end, len(self.dataset.steps))))
            self._remaining_steps = self._remaining_steps[1:]
            yield self._load_step(step)

    def close(self) -> None:
        """Stop the workers."""
        self._iterator, self._remaining_steps = iter(()), range(0)

    def _start(self, steps: range) -> None:
        self.close()
        args, has_workers = self.args, self.args.dataloader_num_workers > 0
        loader = DataLoader(
            self.dataset,
            sampler=steps,
            batch_size=None,
            collate_fn=_pack_into_one_storage,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory and has_workers,  # without workers it would only add a copy
            multiprocessing_context=args.dataloader_multiprocessing_context if has_workers else None,
            worker_init_fn=ignore_launcher_signals,
            generator=torch.Generator(),  # the global generator would shift the dropout masks of later steps
        )
        if has_workers:
            start_method = (loader.multiprocessing_context or multiprocessing).get_start_method()
            try:
                with block_signals_for_workers(start_method):
                    self._iterator = iter(loader)
            except (pickle.PicklingError, TypeError) as error:
                raise UserError(
                    f"Loader workers that start with {start_method} need a picklable `data_collator` and transform: "
                    f"{error}. Define them at module level, or set `dataloader_num_workers=0`."
                ) from error
        else:
            self._iterator = iter(loader)
        self._remaining_steps = steps

    def _load_step(self, step: int) -> StepInputs:
        try:
            return next(self._iterator)
        except RuntimeError, OSError, EOFError:
            if not self.interruption.received_signal:
                raise
        # The launcher's signal has also ended the fork server and its workers. Other processes wait for this step.
        self.close()
        return self.dataset[step]


def _pack_into_one_storage(inputs: Any) -> Any:
    """Each storage that a worker sends uses a file descriptor, and a step may have more tensors than the limit."""
    if get_worker_info() is None:
        return inputs
    sizes: list[int] = []
    recursively_apply(lambda tensor: sizes.append(math.ceil(tensor.nbytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES), inputs)
    buffers = iter(torch.empty(sum(sizes), dtype=torch.uint8).share_memory_().split(sizes))
    return recursively_apply(
        lambda tensor: next(buffers)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor), inputs
    )
