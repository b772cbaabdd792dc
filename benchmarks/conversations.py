"""`pipeline prepare` on conversations, beside transformers' `apply_chat_template` in `datasets.map`.

    python benchmarks/conversations.py                        # with the template of SmolLM2's chat model
    python benchmarks/conversations.py --template FILE        # with another
    python benchmarks/conversations.py --beside FOLDER        # also taking turns with another checkout of this project

The messages are the synthetic text of `prepare.py`, and the tokenizer is SmolLM2's. Each measurement is a fresh process
on all cores, and counts the CPU time of its workers too. Imports and getting the tokenizer are outside the clock.

Our side does all that `prepare` does: it reads the JSON, finds the labels, checks that the template loses nothing,
holds some conversations out, screens the others for near-copies of those, and packs them. The other side only turns
each conversation into ids, with no labels, and its `load_dataset` is not timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
THIS_CHECKOUT = Path(__file__).parents[1]
BLOCK_SIZE = 8192


@dataclass(frozen=True)
class Shape:
    exchanges: int
    question_words: int
    answer_words: int


SHAPES = {"short": Shape(1, 15, 40), "typical": Shape(3, 40, 180), "long": Shape(20, 20, 60)}


def conversations(shape: Shape, texts: Iterator[str]) -> Iterator[list[dict[str, str]]]:
    words = (word for text in texts for word in text.split(" "))
    lengths = {"user": shape.question_words, "assistant": shape.answer_words}
    while True:
        yield [
            {"role": role, "content": " ".join(islice(words, count))}
            for _ in range(shape.exchanges)
            for role, count in lengths.items()
        ]


def generate(name: str, megabytes: int) -> Path:
    from prepare import FOLDER, GPT2, documents, word_types  # Another checkout may lack what that imports.

    from pipeline.tokenization.tokenizer import load_tokenizer

    path = FOLDER / f"conversations-{name}-{megabytes}MB.jsonl"
    if not path.exists():
        load_tokenizer(GPT2).save(FOLDER / "gpt2")
        rows = conversations(SHAPES[name], documents(word_types(FOLDER / "gpt2"), seed=4))
        with path.with_suffix(".draft").open("w") as file:
            while file.tell() < megabytes * 10**6:
                print(json.dumps({"messages": next(rows)}), file=file)
        path.with_suffix(".draft").rename(path)
    return path


def run_ours(file: str, template: str, scratch: str) -> os.times_result:
    """The first call, on one row, leaves the tokenizer in the cache."""
    from pipeline.data.corpus import prepare
    from pipeline.recipe.schema import DataSettings

    Path(scratch, "row.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    common: dict[str, Any] = {"tokenizer": TOKENIZER, "chat_template": template or None, "cache_dir": scratch}
    prepare(DataSettings(sources={"files": f"{scratch}/row.jsonl", "format": "chat"}, validation=0, **common))
    began = os.times()
    prepare(DataSettings(sources={"files": file, "format": "chat"}, block_size=BLOCK_SIZE, **common))
    return began


def run_theirs(file: str, template: str, scratch: str) -> os.times_result:
    import datasets
    import transformers

    datasets.disable_progress_bars()
    stock = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    stock.chat_template = Path(template).read_text() if template else stock.chat_template
    rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=scratch)

    def tokenize(batch: dict) -> dict:
        return {"input_ids": stock.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]}

    began = os.times()
    rows.map(tokenize, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=rows.column_names)
    return began


def measure(side: str, checkout: Path, file: Path, template: str) -> tuple[float, float]:
    """Seconds, and CPU seconds, for each megabyte."""
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        command = [sys.executable, __file__, "--child", side, str(file), template, scratch]
        environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, cpu_seconds = json.loads(done.stdout)
    megabytes = file.stat().st_size / 1e6
    return seconds / megabytes, cpu_seconds / megabytes


def main() -> None:
    from harness import describe_machine

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--template", default="", help="a Jinja file")
    parser.add_argument("--beside", type=Path, help="another checkout")
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    sides = {"pipeline prepare": ("ours", THIS_CHECKOUT), "datasets.map": ("theirs", THIS_CHECKOUT)}
    if options.beside:
        sides["the other checkout"] = ("ours", options.beside)

    print(describe_machine())
    print(f"{'':<30}{'MB/s':>8}{'CPU s/MB':>10}{'relative':>10}")
    for name in options.shapes:
        file = generate(name, options.megabytes)
        turns = [[measure(*side, file, options.template) for side in sides.values()] for _ in range(options.turns)]
        medians = [list(map(statistics.median, zip(*side, strict=True))) for side in zip(*turns, strict=True)]
        for label, (seconds, cpu_seconds) in zip(sides, medians, strict=True):
            relative = cpu_seconds / medians[0][1]
            print(f"{name:<10}{label:<20}{1 / seconds:>8.1f}{cpu_seconds:>10.3f}{relative:>10.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        start = {"ours": run_ours, "theirs": run_theirs}[sys.argv[2]](*sys.argv[3:])
        end = os.times()
        print(json.dumps([end.elapsed - start.elapsed, sum(end[:4]) - sum(start[:4])]))
    else:
        main()
