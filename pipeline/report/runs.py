"""`pipeline report`: run folders on one page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from plotly.offline import get_plotlyjs

from pipeline.errors import UserError
from pipeline.report.charts import charts, colour
from pipeline.report.comparison import Comparison, group_seeds
from pipeline.report.history import check_run_folder, read_history
from pipeline.report.page import check_destination, write_page
from pipeline.report.settings import differences, flatten
from pipeline.report.summary import figure_columns
from pipeline.runs.folder import RunFolder


def write_report(runs: Sequence[str | Path], output: str | Path) -> None:
    """Write one HTML file, which needs no network, with the runs overlaid. They may still be training."""
    check_destination(Path(output))
    write_comparison(compare_runs(runs), Path(output))


def compare_runs(runs: Sequence[str | Path]) -> Comparison:
    """Read run folders and sweeps' folders, and group the runs that differ only in their seed."""
    paths = list({path.resolve(): path for run in runs for path in _runs_in(Path(run))}.values())
    if not paths:
        raise UserError("There is nothing to report on. Give at least one run folder.")
    for path in paths:
        check_run_folder(path)
    return Comparison(group_seeds([read_history(path, name) for path, name in zip(paths, _names(paths), strict=True)]))


def write_comparison(comparison: Comparison, output: Path) -> None:
    groups = comparison.groups
    started = [group for group in groups if group.runs]
    differing = differences([group.runs[0].recipe for group in started])
    if any(len(group.runs) > 1 for group in started):
        differing.pop("seed", None)
    numbers = {id(group): number for number, group in enumerate(groups)}
    write_page(
        output,
        "runs.html",
        comparison=comparison,
        columns=figure_columns(comparison),
        started=started,
        runs=[(run, number) for number, group in enumerate(groups) for run in group.runs],
        number_of=lambda group: numbers[id(group)],
        charts=charts(groups),
        differences={key: values for key, values in differing.items() if key not in ("notes", "tags")},
        plotly_js=get_plotlyjs(),
        colour=colour,
        flatten=flatten,
    )


def _runs_in(path: Path) -> list[Path]:
    """A sweep's or a ladder's folder stands for those of its runs that have started."""
    listed = (RunFolder(path / "runs" / recipe.stem) for recipe in sorted(path.glob("recipes/*.yaml")))
    return [run.path for run in listed if run.record.is_file() and run.recipe.is_file()] or [path]


def _names(paths: list[Path]) -> list[str]:
    """Each folder's own name, or its path as given where that name is shared."""
    names = [path.resolve().name for path in paths]
    uses = Counter(names)
    return [name if uses[name] == 1 else str(path) for name, path in zip(names, paths, strict=True)]
