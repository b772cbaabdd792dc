"""Whether a recipe may train in its run folder. Nothing here reads data or imports torch, so refusals are quick."""

import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from pipeline.errors import UserError
from pipeline.filesystem.links import is_broken_link
from pipeline.listing.files import would_match
from pipeline.migrations.corpora import other_records_of_sweep
from pipeline.migrations.model_configs import dropouts_that_stay_off
from pipeline.recipe import Recipe
from pipeline.runs.branching import Origin, find_origin, kept_by_a_branch, recorded_origin
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.epochs import with_recorded_length
from pipeline.runs.folder import RunFolder, read_side_file
from pipeline.runs.identity import changes, ended_at, settings_identity, sources_read, steps_taken
from pipeline.runs.model_files import damage_to_model
from pipeline.runs.other_tools import refuse_other_checkpoints
from pipeline.runs.records import Identity
from pipeline.runs.stages import keeping_its_schedule


def admit(recipe: Recipe) -> tuple[Recipe, Origin]:
    """The recipe as its run will follow it, and where that run starts from."""
    run = RunFolder(Path(recipe.run_dir))
    refuse_other_checkpoints(recipe)
    refuse_other_files(run)
    recipe = _keeping_its_dropout(recipe, run)
    origin, recipe = find_origin(recipe), keeping_its_schedule(with_recorded_length(recipe))
    identity = origin.identity(recipe)
    refuse_another_run(run, identity)
    _refuse_starting_again(run, identity["train.steps"])
    _refuse_reading_own_files(run, recipe)
    return recipe, origin


def _keeping_its_dropout(recipe: Recipe, run: RunFolder) -> Recipe:
    """A continued model once lost its dropout. A run, or a sweep, that began in that way goes on so."""
    if not recipe.model.init_from:
        return recipe
    others = [] if "pdrop" in run.path.name else [RunFolder(path.parent) for path in other_records_of_sweep(run.path)]
    begun = next((each for each in (run, *others) if each.has_progress), None)
    keys = dropouts_that_stay_off(begun.read_identity(), settings_identity(recipe)) if begun else []
    model = recipe.model.model_copy(update={key.removeprefix("model."): 0.0 for key in keys})
    return recipe.model_copy(update={"model": model})


def refuse_other_files(run: RunFolder) -> None:
    """Stop if the folder holds something that isn't a run, or a part of it is on a disk that isn't there."""
    for path in (run.path, run.record, *run.contents, *run.checkpoints.glob("step-*")):
        if is_broken_link(path):
            raise UserError(
                f"{path} is a link to {path.readlink()}, which is not there. Mount its disk or correct the link, or "
                "remove the link if what it led to is lost."
            )
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"run_dir {run.path} is a file. Choose a folder.")
    if run.record.is_file():
        return
    for path in run.contents:
        if path.is_file() or any(path.glob("*")):  # An empty folder may be a link, made ready for the run.
            copy = next(filter(Path.is_file, map(run.record_copy, saved_steps(run))), None)
            restore = shlex.join(["cp", str(copy), str(run.record)])
            remedy = f"If it has only lost its run.json, run `{restore}`." if copy else "Choose another run_dir."
            raise UserError(f"{run.path} is not a run folder, and its {path.name} would be lost. {remedy}")


def refuse_another_run(run: RunFolder, identity: Identity, changed_files: Sequence[str] = ()) -> None:
    """Stop if training in this folder would overwrite a run other than the one of this `identity`."""
    refuse_other_files(run)
    record = run.read_record() if run.has_progress else None
    if not (record and record["identity"]):
        return
    changed = changes(record["identity"], identity, steps_taken(run))
    if not changed:
        return
    advice = ["Choose another run_dir."]
    if changed_files:
        changed = [f"its files have changed ({', '.join(changed_files)})"]
        advice.insert(0, "To go on with it, put them back as they were. A source's `exclude` can leave new ones out.")
        advice[1] = "Or choose another run_dir."
    elif saved_steps(run) and not run.is_finished:
        tokens: Identity = {key: identity[key] for key in ("data.sources", "data.tokenizer") if key in identity}
        first = "put back any of its files that have changed, and " if changes(record["identity"], tokens) else ""
        advice.append(f"To resume it as it began, {first}run `{run.resume_command}`.")
    can_branch = "stages" not in identity and not changes(record["identity"], kept_by_a_branch(identity))
    if can_branch and saved_steps(run) and identity["train.steps"] > saved_steps(run)[0]:
        advice.append(
            f"To carry on from it in that other run_dir, also set {shlex.quote(f'train.branch_from={run.path}')}, and "
            "optimizer.branch_ramp_steps so that the learning rate doesn't jump."
        )
    raise UserError(f"{run.path} holds a different run: {'; '.join(changed)}. {' '.join(advice)}")


def _refuse_starting_again(run: RunFolder, last_step: int) -> None:
    """A run that has lost its checkpoints would train from the start, at the same cost, and over its own records."""
    if saved_steps(run) or run.is_finished_at(last_step):
        return
    last_save = read_side_file(run.last_save, "step")
    step = max(ended_at(run), last_save["step"] if last_save else 0)
    has_model = any(run.model.glob("*"))
    if step <= recorded_origin(run.read_record()).step and not has_model:
        return
    remedy = "Put them back, or choose another run_dir to start again."
    damage = damage_to_model(run.model) if has_model else None
    if damage:
        remedy = f"Its model can't be exported again without them, and {run.model}/{damage}. {remedy}"
    elif has_model:
        remedy += f" There, {shlex.quote(f'model.init_from={run.model}')} starts from this run's model."
    progress = f"has trained for {step:,} steps" if step else "has a trained model"
    raise UserError(f"{run.path} {progress}, but its checkpoints are not in {run.checkpoints}. {remedy}")


def _refuse_reading_own_files(run: RunFolder, recipe: Recipe) -> None:
    """A corpus that took in the run's own files would change with every step, and the run could never resume."""
    for source in sources_read(recipe):
        for pattern, file in product(source.files or (), (run.record, run.metrics, run.model / "README.md")):
            if would_match(pattern, file, source.exclude):
                raise UserError(
                    f"{pattern} would take in the files of run_dir {run.path}. Choose a run_dir elsewhere, or add it "
                    "to the source's `exclude`."
                )
