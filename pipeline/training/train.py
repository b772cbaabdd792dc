"""`train`: lock the run folder, set up, fit, export, and record how the launch ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import Diverged, RunFailed, UserError, is_disk_full
from pipeline.launch.parallelism import Parallelism
from pipeline.recipe import Recipe, load_recipe
from pipeline.runs import journal
from pipeline.runs.admission import admit
from pipeline.runs.folder import RunFolder, State
from pipeline.runs.identity import settings_identity
from pipeline.runs.last_copy import LastCopy
from pipeline.runs.lock import RunLock
from pipeline.runs.mirror import Mirror
from pipeline.runs.records import Summary
from pipeline.training.callbacks import Callback, Callbacks, Run
from pipeline.training.stopping import Stopper
from pipeline.training.tracking import Trackers

if TYPE_CHECKING:
    from pipeline.training.preparation import PreparedRun
    from pipeline.training.resuming import Launch

ALREADY_FINISHED = "already finished"
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    state: State
    """`finished` or `stopped`. A run that fails raises."""
    step: int
    reason: str = ""
    summary: Summary | None = None
    """`summary.json`, in the main process of a finished run."""
    diverged: bool = False
    """It finished, but worse than it began or than it was before a jump. If it can't go on, `Diverged` is raised."""


def train(
    recipe: Recipe | str | Path, callbacks: Sequence[Callback] = (), launch: str | Path | None = None
) -> TrainResult:
    """Prepare the data if needed, resume if the run folder has a checkpoint, train, validate and export.

    `launch` is a launch file or a DeepSpeed JSON, for processes that `torchrun` or `deepspeed` has started.
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    parallelism, folder = Parallelism.from_environment(launch), RunFolder(Path(recipe.run_dir))
    is_main, lock = parallelism.processes.is_main, RunLock(folder)
    stopper = Stopper(folder.stop_file, recipe.train, parallelism.processes)

    # What the recipe alone shows to be wrong is refused before the seconds that torch takes to import.
    parallelism.check(recipe)
    hooks = Callbacks(recipe, callbacks, parallelism, Run(recipe, is_main, partial(stopper.request, "callback")))
    mirror = _restore_from_mirror(recipe, parallelism, folder)
    recipe, origin = admit(recipe)

    from pipeline.training import export, preparation, resuming

    with _naming_the_branch(recipe):
        run = preparation.prepare_run(recipe, parallelism, origin, hooks)
    summary = folder.read_summary()
    if summary and folder.is_finished_at(run.steps):
        if is_main:
            resuming.mend_finished_run(run)
        with _mirroring(recipe, mirror):
            return TrainResult(folder.path, "finished", run.steps, ALREADY_FINISHED, summary, folder.has_diverged)

    with stopper.listening(), lock.held() if is_main else nullcontext():
        started, trackers = resuming.start_launch(run, hooks, mirror), Trackers(folder, recipe)
        fail = partial(_record_failure, folder, lock, started.id, trackers)
        with _mirroring(recipe, mirror), _explaining_failure(folder, fail):
            step, stop_reason = _fit_stages(run, started, hooks, stopper, lock, trackers, fail)
            if stop_reason:
                result = TrainResult(folder.path, "stopped", step, stop_reason)
            else:
                summary = export.finish(run, started.device) if is_main else None
                diverged = bool(summary and summary["diverged"])
                result = TrainResult(folder.path, "finished", step, _divergence(summary), summary, diverged)
            if is_main:
                _record_end(folder, started.id, trackers, result)
    return result


def _fit_stages(
    run: "PreparedRun",
    launch: "Launch",
    callbacks: Callbacks,
    stopper: Stopper,
    lock: RunLock,
    trackers: Trackers,
    on_stall: Callable[[str], None],
) -> tuple[int, str | None]:
    """Returns the step reached and, if that isn't the run's last, why it stopped. A stage begins as a resume does."""
    from pipeline.runtime.devices import release_memory
    from pipeline.training import resuming, setup

    if launch.step == run.steps:
        return launch.step, None
    if (run.recipe.train.stop_at_step or run.steps) <= launch.step:
        return launch.step, "stop_at_step"
    setup.try_later_stages(run, launch)
    while True:
        with setup.build_trainer(run, launch, callbacks, stopper, lock) as trainer, stopper.watchdog(on_stall):
            trainer.recorder.logger.track_with(trackers, start=not launch.has_trained)
            stop_reason = trainer.fit()
        step = trainer.state.step
        del trainer  # which frees the model's memory for the next stage, or the export
        if stop_reason or step == run.steps:
            return step, stop_reason
        release_memory()
        launch = resuming.after_stage(run, launch, step)


@contextmanager
def _naming_the_branch(recipe: Recipe) -> Iterator[None]:
    """Trainer's checkpoint is read as `model.init_from`, but the user gave it as `train.branch_from`."""
    try:
        yield
    except UserError as error:
        as_read, as_given = (f"{key} {recipe.model.init_from}" for key in ("model.init_from", "train.branch_from"))
        if recipe.branches_from_trainer and as_read in str(error):
            raise UserError(str(error).replace(as_read, as_given)) from None
        raise


def _divergence(summary: Summary | None) -> str:
    if not (summary and summary["diverged"]):
        return ""
    if "jump_step" in summary:
        return f"diverged: its loss jumped at step {summary['jump_step']}, and never recovered"
    return "diverged: it ended worse than it began"


def _record_end(folder: RunFolder, launch_id: str, trackers: Trackers, result: TrainResult) -> None:
    folder.stop_file.unlink(missing_ok=True)
    journal.append_event(folder.events, "end", result.step, state=result.state, reason=result.reason)
    folder.write_status(result.state, result.step, result.reason, launch_id, result.diverged)
    trackers.close("failed" if result.diverged else result.state)


def _restore_from_mirror(recipe: Recipe, parallelism: Parallelism, folder: RunFolder) -> Mirror | None:
    """Returns the mirror in the main process. The others wait here, so that none reads a half-filled folder."""
    if not recipe.checkpoint.mirror:
        return None
    from pipeline.parallel.distributed import join_processes
    from pipeline.runtime.devices import barrier

    join_processes(parallelism, recipe.train.stall_minutes)
    mirror = Mirror(recipe.checkpoint.mirror, folder, claims=True) if parallelism.processes.is_main else None
    if mirror:
        identity = settings_identity(recipe)
        # Its length may depend on the corpus, or on a parent that has been lost.
        if recipe.train.epochs or (recipe.train.branch_from and not recipe.stages):
            del identity["train.steps"]
        mirror.restore(identity, recipe.train.branch_from)
    barrier()
    return mirror


@contextmanager
def _mirroring(recipe: Recipe, mirror: Mirror | None) -> Iterator[None]:
    """The main process, which has the `mirror`, ends with a last copy. The others wait for that."""
    if not recipe.checkpoint.mirror:
        yield
        return
    from pipeline.runtime.devices import barrier

    last_copy = LastCopy(RunFolder(Path(recipe.run_dir)))

    def end(has_failed: bool) -> None:
        if mirror:
            last_copy.begin()
            mirror.close()
        else:
            last_copy.wait(has_failed)

    with last_copy.promised() if mirror else nullcontext():
        barrier()
        if mirror:
            mirror.start()
        try:
            yield
        except Exception:  # a failure's status is worth copying too. After a second Ctrl-C nobody wants to wait
            end(has_failed=True)
            raise
        end(has_failed=False)


@contextmanager
def _explaining_failure(folder: RunFolder, fail: Callable[[str, bool], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        explained = _explain(error, folder)
        known = isinstance(explained, RunFailed | UserError)
        fail(str(explained) if known else f"{type(error).__name__}: {error}", isinstance(error, Diverged))
        if explained is error:
            raise
        raise explained from error


def _explain(error: BaseException, folder: RunFolder) -> BaseException:
    from pipeline.runtime.devices import is_out_of_memory

    if is_out_of_memory(error):
        return RunFailed(
            "Out of memory. Lower train.micro_batch_size or set train.gradient_checkpointing=true, and rerun: "
            f"neither changes the losses. `pipeline plan` shows what fits. ({str(error).splitlines()[0][:160]})"
        )
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER):
        return RunFailed("Lost contact with another process. Rerun to resume from the last checkpoint.")
    if isinstance(error, OSError) and is_disk_full(error):
        return RunFailed(f"Could not write to {folder.path}: {error.strerror}. Make room, and rerun to resume.")
    return error


def _record_failure(
    folder: RunFolder, lock: RunLock, launch_id: str, trackers: Trackers, reason: str, diverged: bool = False
) -> None:
    """Any process may be the one that fails. The first to say so is the cause, and the rest are its effects."""
    with suppress(OSError):  # the disk may be the cause, and the error is raised either way
        status = folder.read_status()
        # If it is another launch's, that job has taken the folder over.
        if not lock.lost and status and (status.state, status.launch) == ("running", launch_id):
            step = journal.last_line(folder.metrics).get("step", 0)
            folder.write_status("failed", step, reason, launch_id, diverged)
            journal.append_event(folder.events, "end", step, state="failed", reason=reason)
    trackers.close("failed")
