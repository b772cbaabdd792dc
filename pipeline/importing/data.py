"""The sources that `run_clm.py` trains and validates on."""

import codecs
import csv
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from pipeline.errors import RunFailed, UserError
from pipeline.importing.flags import Flags
from pipeline.ingest.hub import dataset_files
from pipeline.recipe import Source


def import_data(flags: Flags, block_size: int, notes: list[str]) -> dict[str, Any]:
    """`sources` and `validation`. As in run_clm, a dataset's name comes before any files."""
    if dataset := flags.text("dataset_name"):
        train, validation = _from_hub(dataset, flags.text("dataset_config_name"), notes)
    elif train_file := flags.text("train_file"):
        validation_file = flags.text("validation_file")
        train = _from_file(train_file, flags, notes)
        validation = _from_file(validation_file, flags, notes) if validation_file else None
    else:
        raise UserError("There is nothing to train on without --train_file or --dataset_name.")

    percentage = flags.integer("validation_split_percentage", 5)
    share = 0 if validation else percentage / 100
    if 0 < share < 1:
        notes.append(f"{share:.0%} of the text is held out by our own rule. run_clm held out its first rows.")
    if (samples := flags.integer("max_train_samples")) and share < 1:
        train["max_tokens"] = math.ceil(samples * block_size / (1 - share))
        notes.append("max_tokens takes a sample from all over the text. --max_train_samples took its first blocks.")
    return {"sources": [train], "validation": [validation] if validation else share}


def _from_hub(name: str, config: str | None, notes: list[str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    train: dict[str, Any] = {"hub": name} | ({"config": config} if config else {})
    try:
        dataset_files(Source(hub=name, config=config))
    except (UserError, RunFailed, OSError):
        split = ", ".join(f"{key}: {value}" for key, value in (train | {"split": "validation"}).items())
        notes.append(
            f"The dataset {name} can't be read from here. If it has a validation split, run_clm validated on that, "
            f"and data.validation should be [{{{split}}}]. If its text is not in the column `text`, set text_field."
        )
        return train, None
    train |= _text_field(name, _dataset_columns(name, config), notes)
    try:
        dataset_files(Source(hub=name, config=config, split="validation"))
    except UserError:
        return train, None
    return train, train | {"split": "validation"}


def _from_file(path: str, flags: Flags, notes: list[str]) -> dict[str, Any]:
    """run_clm joins the lines of a text file, which comes to the file as one document."""
    source: dict[str, Any] = {"files": path}
    keeps_line_breaks = flags.switch("keep_linebreaks", True)
    if path.endswith(".txt"):
        return source if keeps_line_breaks else source | {"split_on": "line"}
    return source | _text_field(path, _file_columns(Path(path)), notes)


def _text_field(name: str, columns: list[str], notes: list[str]) -> dict[str, str]:
    """run_clm takes the column `text`, or else the first."""
    if not columns:
        notes.append(f"{name} can't be read from here. If its text is not in the column `text`, set text_field.")
    return {} if not columns or "text" in columns else {"text_field": columns[0]}


def _dataset_columns(name: str, config: str | None) -> list[str]:
    """From its description, or else from its first row."""
    import datasets

    try:
        if Path(name, "dataset_dict.json").exists():
            return list(datasets.load_from_disk(name)["train"].column_names)
        rows = datasets.load_dataset(name, config, split="train", streaming=True)
        return list(rows.column_names or next(iter(rows)))
    except Exception:  # The Hub's client, and the reader of each format, have exceptions of their own.
        return []


def _file_columns(path: Path) -> list[str]:
    """Those of the first row."""
    with suppress(OSError, ValueError, csv.Error, ijson.JSONError), path.open("rb") as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        if path.suffix == ".csv":
            return next(filter(None, csv.reader(codecs.iterdecode(file, "utf-8"))), [])
        is_array = file.peek().lstrip().startswith(b"[")
        first = next(ijson.items(file, "item" if is_array else "", multiple_values=True), None)
        return list(first) if isinstance(first, dict) else []
    return []
