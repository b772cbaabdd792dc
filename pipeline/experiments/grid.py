"""A recipe, the values to try and a number of seeds, as the runs of a sweep, each with its recipe checked."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from pydantic import JsonValue

from pipeline.errors import UserError
from pipeline.filesystem.atomic import write_text
from pipeline.recipe import Decides, Recipe, dump_recipe
from pipeline.recipe.draft import Draft, read_draft
from pipeline.recipe.overrides import value_at
from pipeline.recipe.small_corpus import suit_to_corpus
from pipeline.report.settings import changed_settings, flatten, marked, read_settings, short_names, spelled
from pipeline.runs.branching import find_origin
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import changes

MAX_RUNS = 1000  # also what a Slurm array holds by default

_LONGEST_NAME = 120
_QUOTED_OR_CHARACTER = re.compile(r"""(?<![^,\[{: ])("[^"]*"|'[^']*')|.""", re.DOTALL)
_NOT_VARIED = {"seed": "Use --seeds", "run_dir": "Each run gets a folder of its own under --output"}


@dataclass(frozen=True)
class ExperimentRun:
    """One run of an experiment, with the files that start it."""

    name: str
    recipe: Recipe
    output: Path

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.recipe.run_dir))

    @property
    def recipe_file(self) -> Path:
        return self.output / "recipes" / f"{self.name}.yaml"

    @property
    def log(self) -> Path:
        return self.output / "logs" / f"{self.name}.log"

    @property
    def has_result(self) -> bool:
        """People delete the weights of runs that only had to be compared. The figures then still stand."""
        folder = self.folder
        return folder.is_finished or folder.has_diverged or (folder.has_ended and not saved_steps(folder))

    @property
    def leaves_precision_open(self) -> bool:
        return self.recipe.train.precision == self.recipe.train.cpu_precision == "auto"

    def write_recipe(self, cpu_precision: str = "auto") -> None:
        """`cpu_precision` is the experiment's, for a recipe that leaves that open."""
        recipe = self.recipe.with_train(cpu_precision=cpu_precision) if self.leaves_precision_open else self.recipe
        self.recipe_file.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.recipe_file, dump_recipe(recipe))

    def refuse_changed_recipe(self) -> None:
        """A result that was trained with other settings would be ranked as if it had these."""
        if not (self.folder.has_progress and self.folder.recipe.exists()):
            return
        identity = (self.folder.read_record() or {}).get("identity") or {}
        changed = changes(identity, find_origin(self.recipe).identity(self.recipe)) + self._changed(Decides.RESULTS)
        changed += self._changed_cpu_precision()
        if changed:
            raise UserError(
                f"{self.folder.path} was trained with other settings: {'; '.join(changed)}. Choose another --output."
            )

    def changed_data(self) -> list[str]:
        return [change for change in self._changed(Decides.INDIRECTLY) if change.startswith("data.")]

    def _changed_cpu_precision(self) -> list[str]:
        now = self.recipe.train.cpu_precision
        if self.recipe.train.precision != "auto" or now == "auto":
            return []
        was = read_settings(self.folder).get("train.cpu_precision", "auto")
        was = self.folder.cpu_precision if was == "auto" else was
        return [] if was == now else [f"train.cpu_precision was {was} and is now {now}"]

    def _changed(self, mark: Decides) -> list[str]:
        old, new = read_settings(self.folder), flatten(self.recipe.model_dump(mode="json"))
        return changed_settings(marked(old, mark, mark), marked(new, mark, mark))


@dataclass(frozen=True)
class Arm:
    name: str
    settings: dict[str, JsonValue]
    """The varied keys, with this arm's values."""
    runs: list[ExperimentRun]
    """One for each seed."""

    @property
    def has_begun(self) -> bool:
        return any(run.folder.has_progress for run in self.runs)


@dataclass(frozen=True)
class Grid:
    output: Path
    arms: list[Arm]

    @property
    def runs(self) -> list[ExperimentRun]:
        """Every arm's first seed comes first, so that a sweep cut short still covers the grid."""
        return [run for runs in zip(*(arm.runs for arm in self.arms), strict=True) for run in runs]


def make_grid(
    recipe: str | Path, overrides: Sequence[str], vary: Sequence[str], seeds: int, output: str | Path | None
) -> Grid:
    """`vary` holds `KEY=A,B,...` strings. The seeds count up from the recipe's own."""
    axes = dict(_axes(vary))
    count = seeds * math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes at most {MAX_RUNS:,}. Try fewer values or seeds.")
    points = [[f"{key}={value}" for key, value in zip(axes, values, strict=True)] for values in product(*axes.values())]
    drafts = [_read(recipe, overrides, point) for point in points]
    folder = output_folder(output, drafts[0].as_written, "sweep")
    recipes = suit_to_corpus(drafts, folder)
    settings = [dict(_setting(loaded, each) for each in point) for point, loaded in zip(points, recipes, strict=True)]
    names = short_names([{key: spelled(value) for key, value in each.items()} for each in settings])

    arms: list[Arm] = []
    for name, point, loaded, values in zip(names, points, recipes, settings, strict=True):
        first = recipes.index(loaded)
        if first < len(arms):
            raise UserError(f"{' '.join(points[first])} and {' '.join(point)} make the same recipe. Leave one out.")
        runs = [make_run(loaded, values, loaded.seed + n, folder) for n in range(seeds)]
        arms.append(Arm(name or "the recipe", values, runs))
    return Grid(folder, arms)


def output_folder(output: str | Path | None, recipe: Recipe, command: str) -> Path:
    """By default, named for the recipe's run folder and the command."""
    folder = Path(output or f"{recipe.run_dir.rstrip('/')}-{command}").expanduser()
    taken = {"a file": folder.is_file(), "a run": RunFolder(folder).record.exists()}
    taken |= {f"a {other}": (folder / f"{other}.json").exists() for other in ("sweep", "ladder") if other != command}
    for what, is_taken in taken.items():
        if is_taken:
            raise UserError(f"--output {folder} is {what}. Choose another folder.")
    return folder


def make_run(recipe: Recipe, settings: Mapping[str, JsonValue], seed: int, output: Path) -> ExperimentRun:
    """A run of `recipe` with this seed. `settings`, which the recipe already has, only give it its name."""
    text = ",".join(f"{key}={spelled(value)}" for key, value in sorted(settings.items()))
    # No capitals, because on some file systems they make no difference.
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:_LONGEST_NAME]
    if safe != text:
        safe += "-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    name = f"{safe},seed={seed}".lstrip(",")
    changes: dict[str, object] = {"seed": seed, "run_dir": str(output / "runs" / name)}
    if mirror := recipe.checkpoint.mirror:  # or each run would resume from another's checkpoint
        changes["checkpoint"] = recipe.checkpoint.model_copy(update={"mirror": f"{mirror.rstrip('/')}/{name}"})
    return ExperimentRun(name, recipe.model_copy(update=changes), output)


def _axes(vary: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    seen = set()
    for option in vary:
        key, _, text = (part.strip() for part in option.partition("="))
        values = _split(text)
        if not key or "" in values:
            raise UserError(f"--vary {option} should be KEY=A,B,... with no value left out: optimizer.lr=1e-3,3e-3.")
        if key in _NOT_VARIED:
            raise UserError(f"--vary can't take {key}. {_NOT_VARIED[key]}.")
        if key in seen:
            raise UserError(f"--vary has {key} twice. Give all its values at once.")
        seen.add(key)
        yield key, values


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets, braces and quotes."""
    values, depth = [""], 0
    for piece in (match[0] for match in _QUOTED_OR_CHARACTER.finditer(text)):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _read(recipe: str | Path, overrides: Sequence[str], point: list[str]) -> Draft:
    try:
        draft = read_draft(recipe, [*overrides, *point])
    except UserError as error:
        raise UserError(f"{error} (with {' '.join(point)})" if point else str(error)) from None
    if not draft.as_written.data.validation:
        raise UserError(
            "A sweep ranks runs by val_loss, and data.validation is 0. Hold some data out: set it to a share, or to "
            "the files to validate on."
        )
    return draft


def _setting(recipe: Recipe, override: str) -> tuple[str, JsonValue]:
    """The value as the recipe has it, so that 1e-3 and 0.001 are one arm. A group of keys stays as it was typed."""
    key, _, typed = override.partition("=")
    try:
        value = value_at(recipe.model_dump(mode="json"), key)
    except (UserError, LookupError, TypeError):  # The override has renamed its entry.
        return key, typed
    is_group = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    return key, typed if is_group else value
