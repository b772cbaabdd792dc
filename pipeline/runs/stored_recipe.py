"""The recipe that a run keeps in its folder, for the commands that look back at the run."""

from pipeline.errors import UserError
from pipeline.recipe import Recipe, load_recipe
from pipeline.runs.branching import recorded_origin
from pipeline.runs.epochs import with_recorded_length
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import changes, settings_identity, steps_taken


def stored_recipe(run: RunFolder) -> Recipe:
    """Its `run_dir` is where the folder is now. A file that was cut short may still parse, so it is checked."""
    if damage := damage_to_recipe(run):
        raise UserError(
            f"{run.recipe} is no longer the recipe of its run: {damage}. `pipeline train`, with the recipe and "
            "overrides that the run was given, writes it again."
        )
    return _load(run)


def damage_to_recipe(run: RunFolder) -> str | None:
    if not run.recipe.is_file():
        return "it is missing"
    try:
        recipe = _load(run)
    except UserError as error:
        return str(error).removeprefix(str(run.recipe)).strip(":,. ")
    record = run.read_record()
    if not (record and record["identity"]):
        return None
    origin = recorded_origin(record)
    changed = changes(record["identity"], settings_identity(recipe, origin.step, origin.tokens), steps_taken(run))
    return changed[0] if changed else None


def _load(run: RunFolder) -> Recipe:
    return with_recorded_length(load_recipe(run.recipe, {"run_dir": str(run.path)}))
