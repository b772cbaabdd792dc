"""The log-likelihoods of continuations, with whatever several begin with computed once.

A row is a prefix tree, laid out depth first: a question's choices, or questions that follow the same solved examples.
`position_ids` give each token its depth, and the attention mask lets it see only its ancestors. So one forward pass of
the stock model scores them all, with no cache. A model that would not obey that gets a row for each continuation.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

from pipeline.evaluation.predictor import Predictor, as_mask, batches
from pipeline.runtime.processes import Processes

# Sharing saves matmuls, and costs attention over the whole row. At about this length the two are alike.
_LONG_ROW = 1024


@dataclass(frozen=True)
class LikelihoodRequest:
    context: list[int]
    continuation: list[int]


@dataclass
class _PackedRow:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """Where each token's descendants end. It is seen by itself and the tokens up to there."""
    places: list[int] = field(default_factory=list)
    """Where a prediction is scored. `targets` has the right token for each, and `requests` whom it counts for."""
    targets: list[int] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)
    _last: list[int] = field(default_factory=list)
    _path: list[int] = field(default_factory=list)

    def shared_with(self, inputs: list[int]) -> int:
        """How many tokens `inputs` have in common with those added last."""
        return sum(takewhile(bool, map(eq, inputs, self._last)))

    @property
    def is_tree(self) -> bool:
        return len(self.tokens) > len(self._last)

    def add(self, inputs: list[int], shared: int, targets: list[int], request: int) -> None:
        """Inputs must come in sorted order, which keeps each token's descendants together."""
        start = len(self.tokens)
        self.tokens += inputs[shared:]
        self.positions += range(shared, len(inputs))
        self.ends += [0] * (len(inputs) - shared)
        self._path[shared:] = range(start, len(self.tokens))
        for place in self._path:
            self.ends[place] = len(self.tokens)
        self.places += self._path[-len(targets) :]
        self.targets += targets
        self.requests += [request] * len(targets)
        self._last = inputs


@dataclass(frozen=True)
class _Pass:
    grid: Tensor
    """The rows' tokens, positions and ends: `[3, rows, length]`."""
    has_trees: bool
    places: Tensor
    """The tokens, counted over all rows, that predict a target."""
    targets: Tensor
    """For each, which of `places` predicts it, its token, and the request that it counts for: `[3, targets]`."""


class Likelihoods:
    """Lays out this process's forward passes once, to be run on the model as often as it changes."""

    def __init__(
        self,
        requests: Sequence[LikelihoodRequest],
        context_tokens: int,
        tree_tokens: float,
        pass_tokens: int,
        share: Processes,
        unscaled_tokens: float = math.inf,
    ) -> None:
        """No row that branches is longer than `tree_tokens`. A text longer than `unscaled_tokens` shares no row."""
        self._count = len(requests)
        rows = sorted(
            _rows(requests, context_tokens, tree_tokens, unscaled_tokens), key=lambda row: len(row.tokens), reverse=True
        )
        every = [
            batch
            for _, alike in groupby(rows, lambda row: len(row.tokens) > tree_tokens)  # these must get no mask
            for batch in batches(list(alike), lambda row: len(row.tokens), pass_tokens)
        ]
        self._passes = [_as_pass(batch) for batch in every[share.rank :: share.count]]
        places = [sum(len(set(row.places)) for row in batch) for batch in every]
        self._most_places = [max(places[at : at + share.count]) for at in range(0, len(every), share.count)]
        # A sharded model communicates in every pass, so a process with one batch fewer makes a pass for nothing.
        self._idle = [_as_pass(every[-1][:1]) for _ in self._most_places[len(self._passes) :]]

    def run(self, predictor: Predictor, on_progress: Callable[[float], object]) -> Tensor:
        """This process's part of each request's log-likelihood, and of how many of its tokens were not the likeliest:
        `[requests, 2]`, in float64 on the CPU."""
        totals = torch.zeros(self._count, 2, dtype=torch.float64)
        for number, (one, most_places) in enumerate(zip(self._passes + self._idle, self._most_places, strict=True)):
            scores = _scores(predictor, one, most_places)
            if number < len(self._passes):
                totals.index_add_(0, one.targets[2], scores.cpu().double())
            on_progress((number + 1) / len(self._most_places))
        return totals


def _scores(predictor: Predictor, one: _Pass, most_places: int) -> Tensor:
    """Each target's log-probability, and whether another token was chosen: `[targets, 2]`."""
    tokens, positions, ends = one.grid.to(predictor.device, torch.long)
    inputs = {"input_ids": tokens}
    if one.has_trees:
        index = torch.arange(tokens.shape[1], device=predictor.device)
        sees = (index <= index[:, None]) & (index[:, None] < ends[:, None, None, :])
        inputs |= {"position_ids": positions, "attention_mask": as_mask(sees)}
    elif tokens.shape[1] > predictor.unscaled_tokens:
        inputs["position_ids"] = positions
    targets, done = one.targets.to(predictor.device, torch.long), 0
    scores = torch.empty(targets.shape[1], 2, device=predictor.device)
    for logits in predictor.logits(inputs, one.places, most_places):
        first, last = np.searchsorted(one.targets[0].numpy(), [done, done + len(logits)])
        rows, wanted = targets[0, first:last] - done, targets[1, first:last]
        scores[first:last, 0] = logits.log_softmax(1)[rows, wanted]
        scores[first:last, 1] = logits.argmax(1)[rows] != wanted
        done += len(logits)
    return scores


def _rows(
    requests: Sequence[LikelihoodRequest], context_tokens: int, tree_tokens: float, unscaled_tokens: float
) -> Iterator[_PackedRow]:
    windows = [(*window, n) for n, request in enumerate(requests) for window in _windows(request, context_tokens)]
    row, room = _PackedRow(), 0.0
    for inputs, targets, number in sorted(windows):
        if len(inputs) > unscaled_tokens:  # Even its first tokens' states depend on its length.
            alone = _PackedRow()
            alone.add(inputs, 0, targets, number)
            yield alone
            continue
        shared = row.shared_with(inputs)
        new = len(inputs) - shared
        length = len(row.tokens) + new
        only_extends = shared == len(row.tokens)
        if row.tokens and not only_extends and (length > room or new * length > shared * _LONG_ROW):
            yield row
            row, shared = _PackedRow(), 0
        if shared == len(row.tokens):
            room = min(tree_tokens, len(inputs) + _LONG_ROW)
        row.add(inputs, shared, targets, number)
    if row.tokens:
        yield row


def _windows(request: LikelihoodRequest, context_tokens: int) -> Iterator[tuple[list[int], list[int]]]:
    """Inputs, cut from the left to fit, and the targets of their last tokens.

    A continuation that is itself too long, which the harness refuses, is scored half a context at a time.
    """
    tokens, length = request.context + request.continuation, len(request.continuation)
    stride = length if length <= context_tokens else max(1, context_tokens // 2)
    for start in range(len(request.context), len(tokens), stride):
        end = min(start + stride, len(tokens))
        yield tokens[max(0, end - 1 - context_tokens) : end - 1], tokens[start:end]


def _as_pass(rows: Sequence[_PackedRow]) -> _Pass:
    length = len(rows[0].tokens)
    grid = np.zeros((3, len(rows), length), np.int32)
    grid[2] = np.arange(1, length + 1)  # padding sees only itself
    for number, row in enumerate(rows):
        grid[:, number, : len(row.tokens)] = row.tokens, row.positions, row.ends
    scored = np.concatenate([np.add(row.places, number * length) for number, row in enumerate(rows)])
    places, place_of_target = np.unique(scored, return_inverse=True)
    targets = np.vstack([place_of_target, np.hstack([(row.targets, row.requests) for row in rows])])
    in_order = torch.tensor(targets[:, place_of_target.argsort(kind="stable")], dtype=torch.int32)
    return _Pass(torch.from_numpy(grid), any(row.is_tree for row in rows), torch.from_numpy(places), in_order)
