"""Checks that training is right: against stock transformers, between processes, against one process, and resumed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import torch
import xxhash

from pipeline.checking.nodes import Nodes, gather
from pipeline.checking.results import Check
from pipeline.checking.trial import TrainingTrial, steps
from pipeline.errors import RunFailed, describe_error
from pipeline.launch.parallelism import Parallelism
from pipeline.model.comparison import describe
from pipeline.model.introspection import layers
from pipeline.parallel import Engine, EngineSpec
from pipeline.parallel.distributed import damage_to
from pipeline.runs.checkpoints.format import Checkpoint, checkpoint_path
from pipeline.runs.folder import RunFolder
from pipeline.runs.records import Metrics
from pipeline.runtime.devices import barrier, release_memory, sum_over_processes
from pipeline.runtime.mesh import FlatPlacement
from pipeline.terminal.console import size
from pipeline.training.trainer import Trainer

_STEPS, _SAVED_STEP, _MICRO_BATCHES = 4, 2, 2
_SHORTEST_BLOCK = 32
# Of work at the full matmul rate: for the comparison with stock transformers, and for one process's steps.
_SECONDS = 5
# With its usual eps, AdamW moves a weight by the sign of its gradient, even where that is only rounding.
_OPTIMIZER: dict[str, float | None] = {"lr": 1e-3, "muon_lr": 5e-3, "eps": 1e-4, "warmup_steps": 0}
_OPTIMIZER |= {"base_batch_tokens": None, "base_tokens": None}


def check_gradients(spec: EngineSpec, nodes: Nodes, flops_per_second: float) -> Check:
    shape, depth = spec.config.shape, spec.config.shallow.shape.n_layer
    flops = spec.config.shallow.shape.flops_per_token(spec.block_size)
    block_size, rows = _within(_SECONDS * flops_per_second / flops / 2, spec.block_size, spec.micro_batch_size)
    block_size += -block_size % spec.parallelism.sequence
    measured = {}
    try:
        comparison = spec.compare_with_stock(rows, block_size)
        agrees, found = comparison.agrees, str(comparison)
        if math.isfinite(comparison.loss_error + comparison.gradient_error):
            measured = {"loss_error": comparison.loss_error, "gradient_error": comparison.gradient_error}
    except RunFailed:
        raise
    except Exception as error:  # a compiler or a kernel may raise anything
        agrees, found = False, describe_error(error)
    release_memory()
    problem = nodes.first_problem(gather(None if agrees else found))
    scope = f"{describe(spec.forward)}, {depth} of {shape.n_layer} layers, {rows} x {block_size:,} tokens"
    detail = f"{_sentence(problem or found)} Tried: {scope}."
    if problem:
        detail += " With train.verify=true, a run falls back to a slower path that agrees, or stops."
    return Check("loss and gradients", not problem, detail, measured)


@dataclass(frozen=True)
class _Outcome:
    """Where some steps led."""

    metrics: list[Metrics]
    weights: dict[str, tuple[tuple[FlatPlacement, int, int], torch.Tensor]]
    """This process's shard of each flattened parameter, and which elements those are."""

    @classmethod
    def of(cls, engine: Engine, metrics: list[Metrics]) -> "_Outcome":
        shards = {
            p.parameter: ((p.placement, p.start, p.stop), p.of(p.owner).to("cpu", copy=True)) for p in engine.shards
        }
        return cls(metrics, shards)


def check_training(trial: TrainingTrial, nodes: Nodes, flops_per_second: float, shared: bool) -> Iterator[Check]:
    """On a model and a batch small enough for one process. `shared` says whether all see the trial's folder."""
    depth, count = trial.config.shape.n_layer, nodes.processes.count
    trial = _small(trial, flops_per_second)
    recipe = trial.recipe
    start, alone = _train_alone(trial)
    release_memory()
    unbroken, same, saved = _train_and_save(trial, nodes, shared)
    release_memory()
    yield same

    tolerance = _tolerance(trial)
    agrees, found, measured = _compare(unbroken, alone, start, tolerance)
    scope = (
        f"Tried: {_STEPS} steps of {recipe.batch_blocks:,} x {recipe.data.block_size:,} tokens, "
        f"{trial.config.shape.n_layer} of {depth} layers, no dropout."
    )
    other = "one process" if count > 1 else "a plain run with no accumulation"
    yield Check("one process", agrees, f"Beside {other}, {found}. {scope}", measured)

    if not shared:
        yield Check("save and resume", False, "Not tried, since it needs the run folder.")
        return
    checkpoint = Checkpoint(checkpoint_path(RunFolder(trial.folder), _SAVED_STEP))
    if damage := nodes.first_problem(gather(damage_to(checkpoint, nodes.processes))):
        yield Check("save and resume", False, f"The checkpoint is damaged. {_sentence(damage)}")
        return
    with trial.trainer(checkpoint) as trainer:
        loaded = _saved_digests(trainer.engine)
        resumed = _Outcome.of(trainer.engine, list(islice(steps(trainer), _STEPS - _SAVED_STEP)))
    changed = next((f"{name} came back changed" for name in saved if loaded.get(name) != saved[name]), None)
    problem = nodes.first_problem(gather(changed))
    agrees, found, measured = _compare(resumed, unbroken, start, tolerance)
    written = size(sum(shard.size_bytes for shard in checkpoint.manifest.shards))
    detail = _sentence(problem or f"the weights and the optimizer's state ({written}) came back bit for bit")
    yield Check("save and resume", agrees and not problem, f"{detail} Beside an unbroken run, {found}.", measured)


def _small(trial: TrainingTrial, flops_per_second: float) -> TrainingTrial:
    train, count = trial.recipe.train, trial.parallelism.mesh.data.count
    config = trial.config.shallow.without_randomness()  # each process draws its own dropout
    flops = _STEPS * _MICRO_BATCHES * count * config.shape.flops_per_token(trial.recipe.data.block_size)
    # The real micro-batch is compiled already, and another would have to be.
    most = int(train.micro_batch_size) if train.compile else min(2, int(train.micro_batch_size))
    block_size, rows = _within(_SECONDS * flops_per_second / flops, trial.recipe.data.block_size, most)
    block_size += -block_size % (trial.parallelism.sequence * (16 if train.precision == "fp8" else 1))
    small = replace(trial, config=config).with_settings("optimizer", **_OPTIMIZER)
    return small.with_batch(block_size, rows, _MICRO_BATCHES * rows * count)


def _within(tokens: float, block_size: int, rows: int) -> tuple[int, int]:
    """The block size and rows of a micro-batch of about so many tokens at most. Rows go first."""
    shorter = max(_SHORTEST_BLOCK, 2 ** int(math.log2(max(1, tokens))))
    return block_size if block_size <= tokens else min(block_size, shorter), max(1, min(rows, int(tokens / block_size)))


def _train_alone(trial: TrainingTrial) -> tuple[_Outcome, _Outcome]:
    """Before and after. Every process does it, so none has to send weights to another."""
    count = trial.parallelism.processes.count
    rows = "auto" if count > 1 else trial.recipe.batch_blocks
    alone = replace(trial, parallelism=Parallelism()).with_settings("train", compile=False, micro_batch_size=rows)
    with alone.trainer() as trainer:
        start = _Outcome.of(trainer.engine, [])
        metrics = []
        for _ in range(_STEPS):
            step, micro_batches = next(trainer.batches)
            with _rounded_as_under(trial.parallelism, trainer.engine):
                results = trainer.compute_gradients(step, micro_batches)
            metrics.append(trainer.recorder.read(trainer.update(step, results)))
            trainer.recorder.record(metrics[-1])
        return start, _Outcome.of(trainer.engine, metrics)


@contextmanager
def _rounded_as_under(parallelism: Parallelism, engine: Engine) -> Iterator[None]:
    """In bf16, ZeRO computes with every weight rounded, and FSDP with the layers'. Autocast alone rounds only matrices.

    A norm's first updates are below that rounding, which can move a gradient norm by 2% within a few steps.
    """
    stock, rounds = engine.model.model, engine.spec.forward.dtype == torch.bfloat16 and parallelism.engine != "ddp"
    part = layers(stock) if parallelism.engine == "fsdp" else stock
    exact = {parameter: parameter.data for parameter in part.parameters() if rounds}
    for parameter, values in exact.items():
        parameter.data = values.bfloat16().float()
    yield
    for parameter, values in exact.items():
        parameter.data = values


def _train_and_save(trial: TrainingTrial, nodes: Nodes, shared: bool) -> tuple[_Outcome, Check, dict[str, str]]:
    with trial.trainer() as trainer:
        stepping = steps(trainer)
        metrics, saved = list(islice(stepping, _SAVED_STEP)), _saved_digests(trainer.engine)
        if shared:
            trainer.checkpointer.save(trainer.state)  # in the background, while the next steps change the weights
        metrics += islice(stepping, _STEPS - _SAVED_STEP)
        trainer.checkpointer.saver.wait()
        barrier()
        return _Outcome.of(trainer.engine, metrics), _same_weights(trainer, nodes), saved


def _same_weights(trainer: Trainer, nodes: Nodes) -> Check:
    """Whatever two processes both hold: the optimizer's shards, and the whole weights of the forward pass."""
    engine, count = trainer.engine, nodes.processes.count
    if count == 1:
        return Check("same weights", True, "One process has the only copy.", judged=False)
    held = {
        (p.parameter, p.placement, p.start, p.stop): _digest(p.of(p.owner)) for p in engine.shards if p.start < p.stop
    }
    if not engine.spec.parallelism.shards_weights:
        held |= {
            (name, FlatPlacement(), 0, -1): _digest(weights) for name, weights in engine.model.model.named_parameters()
        }
    every = gather(held)
    first = {key: digest for theirs in reversed(every) for key, digest in theirs.items()}
    problems = [
        next((f"{key[0]} differs from another process's copy" for key in theirs if theirs[key] != first[key]), None)
        for theirs in every
    ]
    if problem := nodes.first_problem(problems):
        return Check("same weights", False, _sentence(f"{problem} after {_STEPS} steps"))
    if len(first) == sum(map(len, every)):
        return Check("same weights", True, "No two processes hold the same weight.", judged=False)
    return Check("same weights", True, f"After {_STEPS} steps, all copies in {count} processes have the same bits.")


def _tolerance(trial: TrainingTrial) -> float:
    """For the change in any one parameter. A tenth of it is allowed in a gradient norm, and a hundredth in a loss."""
    if trial.recipe.train.precision == "fp32" and trial.device.type == "cpu":
        return 1e-2
    if trial.recipe.train.precision == "fp8":  # each process scales, and so rounds, by its own micro-batch
        return 0.8
    return 0.5 if trial.recipe.optimizer.name == "muon" else 0.2  # Muon magnifies a gradient's smallest directions


def _compare(ours: _Outcome, theirs: _Outcome, start: _Outcome, tolerance: float) -> tuple[bool, str, dict[str, float]]:
    """Their weights, relative to how far they have moved since `start`, and the metrics of the steps that both took."""
    sums = []
    for name, (elements, weights) in ours.weights.items():
        their_elements, expected = theirs.weights[name]
        expected = expected if their_elements == elements else elements[0].take(expected, *elements[1:])
        moved = expected - elements[0].take(start.weights[name][1], *elements[1:])
        sums += [(weights - expected).square().sum().item(), moved.square().sum().item(), len(weights)]
    differences, moves, sizes = torch.tensor(sum_over_processes(sums), dtype=torch.float64).view(-1, 3).T
    # A parameter whose gradient should be zero moves only by rounding. It is judged against the others' movement.
    floors = 1e-2 * (moves / sizes).median() * sizes
    by_parameter = (differences / moves.maximum(floors)).sqrt().nan_to_num(math.inf, math.inf)
    worst = list(ours.weights)[int(by_parameter.argmax())]

    pairs = list(zip(ours.metrics, theirs.metrics[-len(ours.metrics) :], strict=True))
    errors = {"update_error": by_parameter.max().item()}
    for key in ("loss", "grad_norm"):
        values = torch.tensor([[a.get(key), b.get(key)] for a, b in pairs], dtype=torch.float64)
        errors[f"{key}_error"] = max(
            gather((values[:, 0] / values[:, 1] - 1).abs().max().nan_to_num(math.inf, math.inf).item())
        )
    if not math.isfinite(sum(errors.values())):
        return False, "nothing can be compared: a loss or a gradient isn't finite, or the weights didn't move", {}
    limits = {"update_error": tolerance, "grad_norm_error": tolerance / 10, "loss_error": tolerance / 100}
    loss, norm, update = (f"{errors[key]:.1e} (limit {limits[key]:.0e})" for key in reversed(limits))
    found = f"losses differ by {loss}, gradient norms by {norm} and updates by up to {update}, in {worst}"
    if not any(errors.values()):
        found = "losses, gradient norms and weights are the same"
    return all(errors[key] <= limits[key] for key in limits), found, errors


def _saved_digests(engine: Engine) -> dict[str, str]:
    parts = engine.shards_to_save()
    return {f"{kind}/{part.parameter}": _digest(flat) for part in parts for kind, flat in part.tensors.items()}


def _digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)


def _sentence(text: str) -> str:
    return f"{text[0].upper() + text[1:] if text.startswith(('the ', 'a ')) else text}."
