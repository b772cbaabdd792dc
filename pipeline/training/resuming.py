"""Where a launch takes its run up: the checkpoint to go on from, and a run folder that is made to agree with it."""

import shutil
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from pipeline.errors import RunFailed, UserError
from pipeline.filesystem.atomic import replacing_folder, write_text
from pipeline.model.location import is_hub_name
from pipeline.parallel import distributed
from pipeline.recipe import Decides, dump_recipe
from pipeline.runs import journal
from pipeline.runs.admission import refuse_another_run
from pipeline.runs.checkpoints import rotation
from pipeline.runs.checkpoints.finding import newest_checkpoint
from pipeline.runs.checkpoints.format import Checkpoint, checkpoint_path, saved_steps
from pipeline.runs.folder import FORMAT
from pipeline.runs.mirror import Mirror
from pipeline.runs.model_files import damage_to_setup
from pipeline.runs.records import CpuPrecision, RunRecord
from pipeline.runs.rollbacks import Rollback, read_rollbacks, write_rollbacks
from pipeline.runs.sampler import Sampler
from pipeline.runs.stages import damage_to_stage_configs
from pipeline.runs.stored_recipe import damage_to_recipe
from pipeline.runtime.devices import barrier, from_every_process
from pipeline.runtime.processor import has_fast_bf16
from pipeline.runtime.retrying import attempts
from pipeline.terminal.console import say, say_unused
from pipeline.training.callbacks import Callbacks
from pipeline.training.preparation import PreparedRun

_SECONDS_TO_APPEAR = (1, 4, 15, 45)


@dataclass(frozen=True)
class Launch:
    """One start of the run's processes, and how far it has got."""

    id: str
    device: torch.device
    checkpoint: Checkpoint | None
    """What its next stage begins from: the run's own, a parent's, or nothing."""
    rollbacks: tuple[Rollback, ...] = ()
    has_trained: bool = False
    """It has got to `checkpoint` itself, at the end of a stage."""
    trainer_steps: int = 0
    """In a branch from a checkpoint of transformers' Trainer, its step. That is where to begin without `checkpoint`."""
    cpu_precision: CpuPrecision = "fp32"
    """What `train.precision: auto` means on a CPU, in all processes."""

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.state.step if self.checkpoint else self.trainer_steps

    def sampler(self, run: PreparedRun) -> Sampler:
        timeline = replace(run.origin.timeline(run.recipe), rollbacks=self.rollbacks)
        return Sampler(run.recipe, run.corpus, timeline, self.checkpoint.manifest if self.checkpoint else None)


def start_launch(run: PreparedRun, callbacks: Callbacks, mirror: Mirror | None) -> Launch:
    """Join the other processes, find the newest whole checkpoint, and make the folder's records end where it does."""
    folder, processes, parent = run.folder, run.parallelism.processes, run.origin.parent
    refuse_another_run(folder, run.identity)  # another job may have begun here while the data was prepared
    device = distributed.join_processes(run.parallelism, run.recipe.train.stall_minutes)
    launch_id = distributed.new_launch_id(processes)
    # Nodes may spell paths differently, so callbacks and tasks are compared by what was loaded.
    settings = run.recipe.marked(Decides.COMMUNICATION, Decides.RESULTS)
    settings |= {"callbacks": callbacks.describe(), "eval.tasks": len(run.tasks)}
    distributed.check_agreement(folder, run.identity, settings, processes, launch_id)

    own = _newest_whole_checkpoint(run, mirror)
    if parent and not own and (problem := distributed.damage_to(parent, processes)):
        what = f"is damaged: {problem}" if parent.path.is_dir() else "was removed while the data was prepared"
        raise UserError(f"train.branch_from: {parent.path} {what}. Choose another checkpoint.")
    rollbacks = read_rollbacks(folder, own.manifest.state.rollbacks if own else ())
    launch = Launch(
        launch_id,
        device,
        own or parent,
        rollbacks,
        trainer_steps=run.origin.timeline(run.recipe).trainer_steps,
        cpu_precision=_agreed_cpu_precision(run, device),
    )
    sampler = launch.sampler(run)
    barrier()  # all have read the folder as it was
    if processes.is_main:
        _remove_stale_configs(run)  # first, or after a kill they would pass for those of the record's stages
        _write_record(run, launch, sampler)
        write_text(folder.recipe, dump_recipe(run.recipe))
        _write_setup(run)
        _rewind_records(run, launch)
        rotation.tidy(folder, launch.step)
        folder.write_status("running", launch.step, launch=launch_id)
        _keep_earlier_results(run, launch)
    barrier()
    return launch


def after_stage(run: PreparedRun, launch: Launch, step: int) -> Launch:
    """On a network file system, the checkpoint that the main process has just committed may show late."""
    for _ in attempts(_SECONDS_TO_APPEAR):
        checkpoint = Checkpoint(checkpoint_path(run.folder, step))
        problem = checkpoint.visible_damage()
        if not problem:
            rollbacks = tuple(checkpoint.manifest.state.rollbacks)
            return replace(launch, checkpoint=checkpoint, rollbacks=rollbacks, has_trained=True)
    raise RunFailed(f"The next stage can't begin from {checkpoint.path}: {problem}. Rerun to resume.")


def mend_finished_run(run: PreparedRun) -> None:
    """Write again what other commands need of a run that has no more to train, if it was lost or cut short."""
    if damage_to_recipe(run.folder):
        say(f"Writing {run.folder.recipe} again, since it was missing or damaged.")
        write_text(run.folder.recipe, dump_recipe(run.recipe))
    if damage_to_setup(run.folder.setup) or damage_to_stage_configs(run.folder, run.steps):
        _write_setup(run)
    if run.folder.read_status() is None:
        run.folder.write_status("finished", run.steps, diverged=run.folder.has_diverged)


def _newest_whole_checkpoint(run: PreparedRun, mirror: Mirror | None) -> Checkpoint | None:
    """One that is damaged is first looked for in the mirror, which only the main process has."""
    processes = run.parallelism.processes

    def damage(candidate: Checkpoint) -> str | None:
        problem = distributed.damage_to(candidate, processes)
        if not (problem and run.recipe.checkpoint.mirror):
            return problem
        if mirror:
            mirror.replace_damaged(candidate, problem)
        barrier()
        return distributed.damage_to(Checkpoint(candidate.path), processes)

    found = newest_checkpoint(run.folder, damage)
    return Checkpoint(found.path) if found else None  # `found` may have cached the manifest of one that was replaced


def _agreed_cpu_precision(run: PreparedRun, device: torch.device) -> CpuPrecision:
    """Nodes may have different processors. A new run takes bf16 only if it uses it at once, since it is recorded."""
    is_in_use = device.type == "cpu" and run.parallelism.resolve(run.recipe).train.precision == "auto"
    wants_bf16 = run.cpu_precision == "bf16" and (is_in_use or run.folder.has_progress)
    agreed: CpuPrecision = "bf16" if all(from_every_process(wants_bf16)) else "fp32"
    if is_in_use and run.recipe.train.cpu_precision not in ("auto", agreed):
        say_unused("train.cpu_precision", f"the run has begun, and keeps {agreed}. train.precision would change that")
    if is_in_use and agreed == "bf16" and not has_fast_bf16():
        say("warning: this run is in bf16, which is slow on this processor. train.precision=fp32 would be faster.")
    return agreed


def _write_record(run: PreparedRun, launch: Launch, sampler: Sampler) -> None:
    earlier = run.folder.read_record() if run.folder.has_progress else None
    hubs = {str(source.hub) for source in run.recipe.trained_sources.values() if is_hub_name(source.hub)}
    record = RunRecord(
        format=FORMAT,
        id=(earlier and earlier["id"]) or uuid.uuid4().hex[:12],
        steps=run.steps,
        parameters=run.config.shape.parameters,
        mixture=sampler.use(),
        datasets=sorted(hubs),
        validation=[each.name for each in run.corpus.sets],
        branched_from=asdict(run.origin.branch) if run.origin.branch else None,
        identity=run.identity,
        corpus=run.corpus.record(),
    )
    if run.recipe.stages:
        record["mixtures"] = sampler.use_by_stage()
    if launch.cpu_precision == "bf16":
        record["bf16_on_cpu"] = True
    run.folder.write_record(record)


def _write_setup(run: PreparedRun) -> None:
    """A run under way keeps the one that it has, if that is whole."""
    folder = run.folder
    damage = damage_to_setup(folder.setup)
    if damage and folder.has_progress:
        say(f"Writing {folder.setup} again, since {damage}.")
    if damage or not folder.has_progress:
        with replacing_folder(folder.setup) as draft:
            run.config.to_transformers().save_pretrained(draft)
            run.generation.to_json_file(draft / "generation_config.json")
            run.corpus.tokenizer.save(draft)
    _remove_stale_configs(run)
    for path, text in _stage_config_files(run).items():
        if not path.exists():  # or a mirror would copy setup/ again
            write_text(path, text)


def _remove_stale_configs(run: PreparedRun) -> None:
    wanted = _stage_config_files(run)
    for path in run.folder.setup.glob("config-from-*"):
        if path not in wanted or path.read_bytes() != wanted[path].encode():
            path.unlink()


def _stage_config_files(run: PreparedRun) -> dict[Path, str]:
    configs = run.stage_configs.items()
    return {run.folder.config_from(step): config.to_transformers().to_json_string() for step, config in configs}


def _rewind_records(run: PreparedRun, launch: Launch) -> None:
    folder, parent = run.folder, run.origin.parent
    journal.rewind(folder.metrics, launch.step, keep_in=folder.discarded_metrics)
    journal.rewind(folder.events)
    if parent and launch.checkpoint is parent and parent.run.metrics.exists():
        shutil.copyfile(parent.run.metrics, folder.metrics)
        journal.rewind(folder.metrics, launch.step)
    recorded = journal.last_line(folder.metrics).get("step", launch.trainer_steps)
    if recorded < launch.step:
        say(f"warning: {folder.metrics} has lost steps {recorded + 1} to {launch.step}. The model has not.")
    if read_rollbacks(folder) != launch.rollbacks:
        write_rollbacks(folder, launch.rollbacks)


def _keep_earlier_results(run: PreparedRun, launch: Launch) -> None:
    """A finished run that has gained a stage keeps what it had finished with."""
    folder = run.folder
    for stage in run.origin.timeline(run.recipe).stages:
        if stage.name and stage.last_step in saved_steps(folder):
            (checkpoint_path(folder, stage.last_step) / rotation.KEEP).touch()
    if launch.step < run.steps and (aside := folder.set_model_aside()):
        say(f"The model that this run had finished with is now in {aside}.")
