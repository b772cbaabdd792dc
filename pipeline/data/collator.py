"""The one place where labels are shifted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.store import marks
from pipeline.store.marks import IGNORED

if TYPE_CHECKING:
    import torch


def shift(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From marked tokens `[rows, length + 1]` to inputs and labels, each `[rows, length]` of int64."""
    ids = (blocks & marks.ID).view(np.int32)
    labels = ids[:, 1:].astype(np.int64)
    labels[~marks.is_labelled(blocks[:, 1:])] = IGNORED
    return ids[:, :-1].astype(np.int64), labels


@dataclass(frozen=True)
class ShiftCollator:
    """Makes `input_ids = block[:-1]` and `labels = block[1:]`, each `[rows, longest block - 1]`.

    `shift_labels` is the same tensor as `labels`, and tells a stock transformers model not to shift again. Short rows
    are padded on the right, which no real token attends to, and their padding is labelled -100. So are the tokens that
    an example's own `labels`, which are not shifted, give as -100.
    """

    pad_id: int = 0

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, "torch.Tensor"]:
        import torch  # here, because `pipeline prepare` imports this package and needs no torch

        inputs, labels = map(torch.from_numpy, shift(_marked_blocks(examples, self.pad_id)))
        return {"input_ids": inputs, "labels": labels, "shift_labels": labels}


@dataclass(frozen=True)
class TrainerCollator:
    """For `transformers.Trainer`, which expects to shift the labels itself, and under some settings always does.

    `input_ids` and `labels` are both the whole block, `[rows, longest block]`, padded as by `ShiftCollator`.
    """

    pad_id: int = 0

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, "torch.Tensor"]:
        import torch

        blocks = _marked_blocks(examples, self.pad_id)
        ids = (blocks & marks.ID).astype(np.int64)
        labels = np.where(marks.is_labelled(blocks), ids, IGNORED)
        labels[:, 0] = IGNORED  # It is never predicted, so no count of labels should include it.
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}


def _marked_blocks(examples: Sequence[Mapping[str, Any]], pad_id: int) -> np.ndarray:
    longest = max(len(example["input_ids"]) for example in examples)
    blocks = np.full((len(examples), longest), pad_id | marks.UNLABELLED, marks.DTYPE)
    for block, example in zip(blocks, examples, strict=True):
        ids = np.asarray(example["input_ids"])
        block[: len(ids)] = ids
        block[: len(ids)][np.asarray(example.get("labels", ids)) == IGNORED] |= marks.UNLABELLED
    return blocks
