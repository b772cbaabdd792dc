"""`pipeline report`: run folders on one page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from plotly.offline import get_plotlyjs

from pipeline.report.charts import charts, colour
from pipeline.report.comparison import Comparison, group_seeds
from pipeline.report.history import read_history
from pipeline.report.page import check_destination, write_page
from pipeline.report.scores import BITS, LOSS
from pipeline.report.settings import NOT_SET, differences
from pipeline.report.summary import change_columns, figure_columns
from pipeline.runs.finding import find_runs


def write_report(runs: Sequence[str | Path], output: str | Path) -> None:
    """Write one HTML file, which needs no network, with the runs overlaid. They may still be training."""
    check_destination(Path(output))
    write_comparison(compare_runs(runs), Path(output))


def compare_runs(runs: Sequence[str | Path]) -> Comparison:
    """Read run folders and sweeps' folders, and group the runs that differ only in their seed."""
    folders = find_runs(runs)
    names = _names([folder.path for folder in folders])
    return Comparison(group_seeds(list(map(read_history, folders, names))))


def write_comparison(comparison: Comparison, output: Path) -> None:
    groups = comparison.groups
    started = [group for group in groups if group.runs]
    differing = differences([group.runs[0].settings for group in started])
    unlisted = {"run_dir", "checkpoint.mirror", "notes", "tags"}  # each run has its own
    if any(len(group.runs) > 1 for group in started):
        unlisted.add("seed")
    write_page(
        output,
        "runs.html",
        comparison=comparison,
        columns=figure_columns(comparison),
        changes=change_columns(comparison),
        started=started,
        runs=[(run, number) for number, group in enumerate(groups) for run in group.runs],
        number_of=groups.index,
        sections=charts(comparison),
        differences={key: values for key, values in differing.items() if key not in unlisted},
        plotly_js=get_plotlyjs(),
        colour=colour,
        LOSS=LOSS,
        BITS=BITS,
        NOT_SET=NOT_SET,
    )


def _names(paths: list[Path]) -> list[str]:
    """Each folder's own name, or its path as given where that name is shared."""
    names = [path.resolve().name for path in paths]
    uses = Counter(names)
    return [name if uses[name] == 1 else str(path) for name, path in zip(names, paths, strict=True)]
