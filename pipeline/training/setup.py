"""From a recipe and a `Parallelism` to a `Trainer`, in three steps: the data and the model's config, the processes
and the checkpoint to start from, and then the engine."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from transformers import GenerationConfig

from pipeline import hardware
from pipeline.console import say
from pipeline.data.corpus import Corpus
from pipeline.data.loader import Loader
from pipeline.devices import barrier, device_name, pick_device
from pipeline.errors import UserError
from pipeline.ingest.tasks import AnyTask, load_tasks
from pipeline.model.config import ModelConfig
from pipeline.model.forward import kernels
from pipeline.model.location import is_hub_name
from pipeline.model.probe import check_model
from pipeline.parallel import build_engine, distributed
from pipeline.parallelism import Parallelism
from pipeline.planning.fit import refuse_what_cannot_fit
from pipeline.planning.inputs import planned_config
from pipeline.recipe import Decides, Recipe, dump_recipe
from pipeline.recipe.schema.model import SHAPE_KEYS
from pipeline.runs import journal
from pipeline.runs.branching import Origin, record_of
from pipeline.runs.checkpoints import rotation
from pipeline.runs.checkpoints.format import Checkpoint, RunState, SpikeState, newest_checkpoint
from pipeline.runs.checkpoints.saving import Saver
from pipeline.runs.folder import FORMAT, RunFolder
from pipeline.runs.identity import Identity, refuse_another_run
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.lock import RunLock
from pipeline.runs.rollbacks import read_rollbacks
from pipeline.storage import replacing_folder, write_text
from pipeline.trackers import check_trackers
from pipeline.training import notices
from pipeline.training.autotune import autotune
from pipeline.training.callbacks import Callbacks
from pipeline.training.checkpointer import Checkpointer
from pipeline.training.initial_model import (
    first_weights,
    generation_config,
    model_config,
    read_inherited,
    recipe_tokenizer,
)
from pipeline.training.logger import Logger
from pipeline.training.sampler import Sampler
from pipeline.training.stability import FIRST_LOSS_SCALE
from pipeline.training.stopping import Stopper
from pipeline.training.trainer import Trainer
from pipeline.training.validation import Validator


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe
    """As the user wrote it. `build_trainer` resolves it, once."""
    parallelism: Parallelism
    folder: RunFolder
    origin: Origin
    corpus: Corpus
    tasks: list[AnyTask]
    sampler: Sampler
    config: ModelConfig
    generation: GenerationConfig
    identity: Identity
    callbacks: dict[str, bool] = field(default_factory=dict)
    """By name, whether each uses the model."""

    @property
    def steps(self) -> int:
        return int(self.identity["train.steps"])


@dataclass(frozen=True)
class Launch:
    id: str
    device: torch.device
    checkpoint: Checkpoint | None

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.state.step if self.checkpoint else 0


def prepare_run(recipe: Recipe, parallelism: Parallelism, origin: Origin, callbacks: Callbacks) -> PreparedRun:
    """Prepares the data if need be, after every refusal that can do without it. It writes nothing to the run folder."""
    check_trackers(recipe.trackers)
    folder = RunFolder(Path(recipe.run_dir))
    earlier = folder if folder.has_progress else origin.parent.run if origin.parent else None
    inherited = read_inherited(recipe, earlier)
    if recipe.train.check_memory and not folder.is_finished:
        device = pick_device()
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        refuse_what_cannot_fit(
            parallelism.resolve(recipe), parallelism, inherited.config if inherited else None, gpu_bytes
        )
    if not earlier and isinstance(recipe.data.tokenizer, str):
        model_config(recipe, recipe_tokenizer(recipe), inherited)
    elif not earlier:  # the tokenizer has yet to be trained
        check_model(recipe, planned_config(recipe)[0])

    tasks = load_tasks(recipe.eval.tasks, recipe.data.cache_dir, recipe.eval.task_limit)
    corpus = prepare_corpus(recipe)
    sampler, config = Sampler(recipe, corpus), model_config(recipe, corpus.tokenizer, inherited)
    generation = generation_config(recipe, config, corpus.tokenizer, inherited)
    identity = {f"model.{key}": value for key, value in config.settings.items() if key in SHAPE_KEYS}
    identity |= {"model.architecture": config.family.model_type} | origin.identity(recipe)
    identity |= {"data.tokenizer": corpus.tokenizer.digest} | sampler.identity
    identity["callbacks"] = list(callbacks.overriding("extra_loss"))
    refuse_another_run(folder, identity)
    origin.check(identity)
    return PreparedRun(
        recipe, parallelism, folder, origin, corpus, tasks, sampler, config, generation, identity, callbacks.describe()
    )


def start_launch(run: PreparedRun) -> Launch:
    """Join the other processes, find the newest whole checkpoint, and make the folder's records end where it does."""
    folder, processes, parent = run.folder, run.parallelism.processes, run.origin.parent
    refuse_another_run(folder, run.identity)  # another job may have begun here while the data was prepared
    device = distributed.join_processes(run.parallelism, run.recipe.train.stall_minutes)
    launch_id = distributed.new_launch_id(processes)
    # Nodes may spell paths differently, so callbacks and tasks are compared by what was loaded.
    settings = run.recipe.marked(Decides.COMMUNICATION, Decides.RESULTS)
    settings |= {"callbacks": run.callbacks, "eval.tasks": len(run.tasks)}
    distributed.check_agreement(folder, run.identity, settings, processes, launch_id)

    checkpoint = newest_checkpoint(folder, lambda candidate: distributed.damage_to(candidate, processes))
    if not checkpoint and parent and (problem := distributed.damage_to(parent, processes)):
        raise UserError(f"train.branch_from: {parent.path} is damaged: {problem}. Choose another checkpoint.")
    launch = Launch(launch_id, device, checkpoint or parent)
    run.sampler.rollbacks = read_rollbacks(folder)
    if launch.checkpoint:
        run.sampler.go_on_from(launch.checkpoint.manifest)
    barrier()  # all have read the folder as it was
    if processes.is_main:
        _describe(run)
        if parent and not checkpoint and parent.run.metrics.exists():
            shutil.copyfile(parent.run.metrics, folder.metrics)
        journal.rewind(folder.metrics, launch.step)
        journal.rewind(folder.events)
        if (recorded := journal.last_line(folder.metrics).get("step", 0)) < launch.step:
            say(f"warning: {folder.metrics} has lost steps {recorded + 1} to {launch.step}. The model has not.")
        rotation.tidy(folder, launch.step)
        folder.write_status("running", launch.step, launch=launch_id)
    barrier()
    return launch


@contextmanager
def build_trainer(
    run: PreparedRun, launch: Launch, callbacks: Callbacks, stopper: Stopper, lock: RunLock
) -> Iterator[Trainer]:
    parallelism, device, checkpoint = run.parallelism, launch.device, launch.checkpoint
    tuned = autotune(
        parallelism.resolve(run.recipe), run.config, parallelism, device, run.steps, run.corpus.isolates_documents
    )
    recipe, spec, schedule = tuned.recipe, tuned.spec, run.origin.schedule(run.recipe.optimizer, run.steps)
    notices.announce(recipe, spec, run.sampler, schedule, run.origin, checkpoint)
    gpu, flops = hardware.identify(device_name(device)), run.config.shape.flops_per_token(spec.block_size)
    logger = Logger(
        run.folder, lock, recipe, run.steps, gpu.flops * parallelism.processes.count / flops if gpu else None
    )
    # A rollback may have to pass over the newest checkpoint.
    keep = max(recipe.checkpoint.keep, 2 * (recipe.train.on_spike == "rollback"))
    saver = Saver(
        run.folder, recipe.checkpoint.model_copy(update={"keep": keep}), run.identity, parallelism.processes, launch.id
    )

    with kernels(device, spec.forward), saver, logger.logging(launch.step + 1):
        engine = build_engine(spec, checkpoint or first_weights(recipe, run.config, run.corpus.tokenizer))
        callbacks.engine, callbacks.on_logged = engine, logger.between_steps
        callbacks.run.recipe, callbacks.run.steps = recipe, run.steps
        checkpointer = Checkpointer(recipe, run.folder, saver, engine, run.sampler, callbacks, logger)
        state = checkpointer.resume(checkpoint) if checkpoint else RunState.initial(run.sampler.state_after(0))
        if checkpoint is run.origin.parent:  # a branch is judged by its own steps
            state = state.replace(
                first_metrics={}, spikes=SpikeState(), nonfinite_in_a_row=0, best_step=None, best_val_loss=None
            )
        state = state.replace(
            loss_scale=(state.loss_scale or FIRST_LOSS_SCALE) if recipe.train.precision == "fp16" else None
        )
        logger.event(
            "start",
            state.step,
            engine=parallelism.name,
            processes=parallelism.processes.count,
            device=device_name(device),
            precision=recipe.train.precision,
            micro_batch_size=spec.micro_batch_size,
            compile=spec.forward.compiled,
            verify=tuned.verification,
        )
        loader = Loader(spec.block_size, spec.micro_batch_size, parallelism.mesh.data, device)
        validator = Validator(recipe, run.corpus, run.tasks, engine, loader, stopper.heartbeat)
        yield Trainer(recipe, engine, schedule, run.sampler, validator, checkpointer, callbacks, logger, stopper, state)
        engine.close()
        distributed.leave_processes()


def _describe(run: PreparedRun) -> None:
    folder = run.folder
    earlier = folder.read_record() if folder.has_progress else None
    record = {
        "format": FORMAT,
        "id": (earlier and earlier["id"]) or uuid.uuid4().hex[:12],
        "steps": run.steps,
        "parameters": run.config.shape.parameters,
        "mixture": [asdict(use) for use in run.sampler.use(run.steps)],
        "datasets": sorted({str(s.hub) for s in run.recipe.data.sources if is_hub_name(s.hub) and s.weight != 0}),
        "validation": [each.name for each in run.corpus.sets],
        "branched_from": record_of(run.origin),
        "identity": run.identity,
        "corpus": run.corpus.record(),
    }
    folder.write_record(record)
    write_text(folder.recipe, dump_recipe(run.recipe))
    if not (earlier and folder.setup.is_dir()):
        with replacing_folder(folder.setup) as draft:
            run.config.to_transformers().save_pretrained(draft)
            run.generation.to_json_file(draft / "generation_config.json")
            run.corpus.tokenizer.save(draft)
