"""A comparison as a table's rows, as text for the terminal, and as JSON."""

from dataclasses import asdict
from typing import Any

from pipeline.display import one_line, table
from pipeline.report.comparison import Comparison, Figure, Group
from pipeline.report.history import History

_NONE = "\N{EN DASH}"


def figure_columns(comparison: Comparison) -> dict[str, list[str]]:
    """Each column's title, and its cell for each group, best first."""
    groups = comparison.ranked

    def cells(figures: list[Figure | None], style: str) -> list[str]:
        return [figure.text(style) if figure else _NONE for figure in figures]

    columns = {
        "seeds": [_seeds(group) for group in groups],
        "step": [_NONE if group.step is None else f"{group.step:,}" for group in groups],
        "val_loss": cells([group.loss for group in groups], ".4f"),
        "bits/byte": cells([group.bits_per_byte for group in groups], ".4f"),
    }
    for name in dict.fromkeys(name for group in groups for name in group.sources):
        columns[f"val_loss/{name}"] = cells([group.sources.get(name) for group in groups], ".4f")
    scored = dict.fromkeys(key for group in groups for key in group.tasks)
    for task, metric in scored:
        if metric != "acc" or (task, "acc_norm") not in scored:
            figures = [group.tasks.get((task, metric)) for group in groups]
            huge = any(figure and figure.mean >= 1e7 for figure in figures)
            columns[f"{task} {metric}"] = cells(figures, ".1%" if metric != "perplexity" else ".1e" if huge else ",.2f")
    return columns


def as_text(comparison: Comparison) -> str:
    groups = comparison.ranked
    columns = {"": [group.name for group in groups], "state": [group.state for group in groups]}
    rows = list(zip(*([title, *cells] for title, cells in (columns | figure_columns(comparison)).items()), strict=True))
    remarks = dict.fromkeys(
        f"{group.name}: {remark}" for group in groups for run in group.runs for remark in _remarks(run)
    )
    unnamed = dict.fromkeys(key for group in groups for key in group.settings if f"{key}=" not in group.name)
    differing = [f"Other settings that differ: {', '.join(unnamed)}."] if unnamed else []
    parts = [table(rows, text_columns=2)]
    parts += ["\n".join(map(one_line, lines)) for lines in ([*differing, *remarks], comparison.notes)]
    return "\n\n".join(filter(None, parts))


def as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "groups": [group_json(group) for group in comparison.ranked],
        "decisive": comparison.decisive,
        "notes": comparison.notes,
        "runs": [_run_json(run) for group in comparison.groups for run in group.runs],
    }


def group_json(group: Group) -> dict[str, Any]:
    return {
        "name": group.name,
        "settings": group.settings,
        "runs": [str(run.path) for run in group.runs],
        "diverged": group.diverged,
        "unfinished": group.unfinished,
        "step": group.step,
        **(asdict(group.loss) if group.loss else {"mean": None, "std": None}),
        "val_bits_per_byte": asdict(group.bits_per_byte) if group.bits_per_byte else None,
        "val_sources": {name: asdict(figure) for name, figure in group.sources.items()},
        "tasks": _by_task({key: asdict(figure) for key, figure in group.tasks.items()}),
    }


def _seeds(group: Group) -> str:
    started = len(group.runs)
    return f"{started} of {started + group.not_started}" if group.not_started else str(started)


def _run_json(run: History) -> dict[str, Any]:
    validation = run.validations[-1] if run.validations else None
    return {
        "name": run.name,
        "run_dir": str(run.path),
        "state": run.status and run.status.state,
        "diverged": run.diverged,
        "seed": run.seed,
        "notes": run.notes,
        "tags": run.tags,
        "step": int(run.last("step") or 0),
        "tokens": int(run.last("tokens") or 0),
        "seconds": run.last("seconds") or 0,
        "tokens_per_second": run.median("tokens_per_second"),
        "val_loss": validation and validation.loss,
        "val_bits_per_byte": validation and validation.bits_per_byte,
        "val_sources": validation.sources if validation else {},
        "tasks": _by_task(run.task_scores[max(run.task_scores)]) if run.task_scores else {},
        "spikes": [{key: value for key, value in spike.items() if key != "blocks"} for spike in run.spikes],
        "rollbacks": run.rollbacks,
    }


def _by_task(values: dict[tuple[str, str], Any]) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for (task, metric), value in values.items():
        tasks.setdefault(task, {})[metric] = value
    return tasks


def _remarks(run: History) -> list[str]:
    counts = {"spike": len(run.spikes), "rollback": len(run.rollbacks)}
    incidents = ", ".join(f"{count} {word}{'s' * (count > 1)}" for word, count in counts.items() if count)
    described = " ".join(filter(None, [run.notes, *(f"[{tag}]" for tag in run.tags)]))
    return [remark for remark in (described, incidents and f"{incidents} with seed {run.seed}") if remark]
