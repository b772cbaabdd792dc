"""`pipeline prepare` and `pipeline cache`."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from pipeline.cli.arguments import AsJson, Overrides, RecipeName, print_json
from pipeline.errors import UserError
from pipeline.processes import Processes

app = typer.Typer()


@app.command()
def prepare(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print the first N blocks of each source.")] = 0,
) -> None:
    """Tokenize a recipe's data, or as much of it as is still to do, and fetch its tasks and its pretrained model."""
    from pipeline.recipe import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    data = loaded.data

    from pipeline.cluster import pretrained
    from pipeline.data import corpus, statistics
    from pipeline.ingest import tasks

    tasks.load_tasks(loaded.eval.tasks, data.cache_dir)
    prepared = corpus.prepare(data)
    if not Processes.from_launcher().is_main:
        return
    if loaded.model.init_from:
        pretrained.fetch(loaded.model.init_from)
    for name, number, text in statistics.first_blocks(prepared, data.block_size, show):
        print(f"--- {name}, block {number} ---\n{text}\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(statistics.statistics(prepared))
    else:
        _print_statistics(statistics.statistics(prepared), data.block_size)


@app.command()
def cache(
    action: Annotated[str, typer.Argument(metavar="[list|remove]", help="By default, list.")] = "list",
    stores: Annotated[list[str] | None, typer.Argument(metavar="[STORE]...", help="Ids, names or paths.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every store and tokenizer.")] = False,
    cache_dir: Annotated[str | None, typer.Option(help="By default $PIPELINE_CACHE, else the user's cache.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the token stores in the cache, or remove some."""
    from pipeline.console import size
    from pipeline.ingest import inventory
    from pipeline.ingest.cache import Cache

    folder = Cache(cache_dir)
    if action == "list" and not (stores or everything):
        items, verb = inventory.list_items(folder), "in"
    elif action == "remove" and bool(stores) != everything:
        items, verb = inventory.remove_items(folder, stores) if stores else inventory.clear(folder), "removed from"
    else:
        raise UserError("Use `pipeline cache`, `pipeline cache remove STORE...` or `pipeline cache remove --all`.")
    if as_json:
        print_json({"path": folder.root, "stores": [asdict(item) for item in items]})
        return
    if items:
        rows = [
            [i.id, i.name, i.state, f"{i.tokens:,}" if i.tokens else "", size(i.disk_bytes), f"{i.modified:%F %R}"]
            for i in items
        ]
        _print_table(["id", "name", "state", "tokens", "disk", "made"], rows, text_columns=3)
    print(
        f"{len(items)} store{'s' * (len(items) != 1)}, {size(sum(i.disk_bytes for i in items))}, {verb} {folder.root}"
    )


def _print_statistics(report: dict[str, Any], block_size: int) -> None:
    from pipeline.console import size

    rows = []
    for source in report["sources"]:
        for split in ("train", "validation"):
            if stream := source[split]:
                tokens, text_bytes = stream["tokens"], stream["text_bytes"]
                counts = [f"{count:,}" for count in (stream["documents"], tokens, (tokens - 1) // block_size)]
                rows.append(
                    [source["name"], split, source["store"], *counts, size(text_bytes), f"{text_bytes / tokens:.2f}"]
                )
    _print_table(["source", "split", "store", "documents", "tokens", "blocks", "text", "bytes/token"], rows, 3)
    print(f"Blocks of {block_size:,} tokens, from a vocabulary of {report['tokenizer']['vocab_size']:,}.")


def _print_table(header: list[str], rows: list[list[str]], text_columns: int) -> None:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = zip(row, widths, strict=True)
        print("  ".join(f"{cell:{'<' if i < text_columns else '>'}{width}}" for i, (cell, width) in enumerate(cells)))
