"""Each finished feature, on a small and a large input: by the command line, from Python, and by stock libraries.

    python benchmarks/commands.py [FEATURE ...] [--sizes small large]

The text is the source of installed packages, as JSON Lines. The small model is the demo's, and the large one has the
shape of GPT-2 124M, whose tokenizer and weights are downloaded. Everything is in fp32.

Each timing is a process of its own, with an empty cache if it tokenizes. "Command" is the whole process, ours or the
peer's script. "Call" is the same work in a process that has already imported the libraries. `plain.py` has the peers.
"""

import argparse
import json
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import plain

GPT2, WORDPIECE = "openai-community/gpt2", "google-bert/bert-base-uncased"
CORPORA = {"small": 2_000_000, "large": 16_000_000, "small-scored": 600_000, "large-scored": 24_000}
COMMON = "extends: tiny\nsmall_corpus: []\ntrackers: []\neval: {samples: 0, every_steps: null}\n"
PROMPT = "The history of the village begins"
# What is imported before a call is timed: for ours, and for the peers of each command, which need no more and no less.
MODEL = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.tokenization_auto"]
OUR_IMPORTS = [*MODEL, "pipeline.training.setup", "pipeline.evaluation.perplexity", "pipeline.cluster.plan"]
PEER_IMPORTS = {"prepare": ["datasets", MODEL[1]], "train": [*MODEL, "transformers.trainer"]}


@dataclass(frozen=True)
class Size:
    name: str
    model: list[str]
    block_size: int
    blocks: int
    muon_steps: int
    new_tokens: int
    report_runs: int

    @property
    def exported(self) -> str:
        return f"models/{self.name}"

    @property
    def overrides(self) -> list[str]:
        batch = f"train={{batch_tokens: {self.blocks * self.block_size}, steps: 2, precision: fp32}}"
        data = f"data={{sources: small.jsonl, block_size: {self.block_size}, validation: 0}}"
        return [*self.model, batch, data, "optimizer={name: adamw, lr: 1e-4}"]


SIZES = {
    "small": Size("small", [], 128, 16, muon_steps=60, new_tokens=100, report_runs=2),
    "large": Size(
        "large",
        ["model={n_layer: 12, n_head: 12, n_embd: 768}", f"data.tokenizer={GPT2}"],
        1024,
        1,
        muon_steps=2,
        new_tokens=200,
        report_runs=20,
    ),
}


@dataclass(frozen=True)
class Feature:
    command: list[Any]
    call: Callable[[], object]
    peer: Callable[[], object] | None = None
    copies: str | None = None
    """A folder that each timing gets afresh, as `scratch`."""
    tokenizes: bool = False


def ours(name: str, *arguments: Any, **options: Any) -> Callable[[], object]:
    """`name` is `module:function` below `pipeline`."""
    module, _, function = name.partition(":")
    return lambda: getattr(import_module(f"pipeline.{module}"), function)(*arguments, **options)


def on_recipe(command: str, function: Callable[[Any], object], overrides: list[str], **rest: Any) -> Feature:
    load = ours("recipe:load_recipe", "recipe.yaml", overrides)
    return Feature([command, "recipe.yaml", *overrides], lambda: function(load()), **rest)


def training(size: Size, *overrides: str, **rest: Any) -> Feature:
    every = [*size.overrides, "run_dir=scratch/run", *overrides]
    return on_recipe("train", lambda recipe: ours("training.train:train", recipe)(), every, **rest)


def preparing(corpus: str, tokenizer: str, peer: Callable[[], object]) -> Feature:
    overrides = [f"data={{sources: {corpus}, tokenizer: {tokenizer}, validation: 0}}"]
    return on_recipe(
        "prepare", lambda recipe: ours("data.corpus:prepare", recipe.data)(), overrides, peer=peer, tokenizes=True
    )


def features(size: Size) -> dict[str, Feature]:
    corpus, scored = f"{size.name}.jsonl", f"{size.name}-scored.jsonl"
    trainer = partial(plain.train, size.exported, size.block_size, size.blocks, output="scratch/trainer")
    writer = GPT2 if size.name == "large" else size.exported
    curves = [f"curves/{number}" for number in range(size.report_runs)]
    planned = ["tiny"] if size.name == "small" else ["llama-70b", "--gpus", "1024"]
    return {
        "start-up": training(size, "train.steps=1", peer=partial(trainer, steps=1)),
        "tokenizer": preparing(corpus, "{train: 16384}", partial(plain.train_tokenizer, corpus, 16384)),
        "wordpiece": preparing(corpus, WORDPIECE, partial(plain.tokenize, corpus, WORDPIECE)),
        "muon": training(
            size,
            "optimizer.name=muon",
            f"train.steps={size.muon_steps}",
            peer=partial(trainer, steps=size.muon_steps, muon=True),
        ),
        # A run validates before its first step, and after its last.
        "validation": training(
            size,
            "train.steps=1",
            f"data.validation=[{scored}]",
            "eval.max_tokens=1M",
            peer=lambda: [trainer(steps=1), *(plain.score(size.exported, scored, size.block_size) for _ in range(2))],
        ),
        "resume": training(size, peer=partial(trainer, steps=2), copies=f"stopped/{size.name}"),
        "eval": Feature(
            ["eval", size.exported, scored],
            ours("evaluation.perplexity:evaluate", size.exported, scored),
            partial(plain.score, size.exported, scored, size.block_size),
        ),
        "generate": Feature(
            ["generate", writer, "--prompt", PROMPT, "--max-new-tokens", size.new_tokens, "--temperature", 0],
            ours("evaluation.generation:generate", writer, PROMPT, max_new_tokens=size.new_tokens, temperature=0),
            partial(plain.generate, writer, PROMPT, size.new_tokens),
        ),
        "export": Feature(
            ["export", f"stopped/{size.name}/run", "scratch/exported"],
            ours("training.export:export_checkpoint", f"stopped/{size.name}/run", Path("scratch/exported")),
            partial(plain.export, size.exported),
        ),
        "report": Feature(
            ["report", *curves, "--output", "scratch/report.html"],
            ours("report.runs:write_report", curves, "scratch/report.html"),
        ),
        "plan": Feature(
            ["plan", *planned],
            lambda: ours("cluster.plan:make_plan", ours("recipe:load_recipe", planned[0])(), *map(int, planned[2:]))(),
        ),
    }


def documents() -> Iterator[str]:
    """Of a few thousand characters or more, so that a block of the large model is seldom cut short."""
    for path in sorted(Path(sysconfig.get_path("purelib")).glob("[tsp]*/**/*.py")):
        if len(text := path.read_text(errors="replace")) > 4000:
            yield text[:100_000]


def write_inputs(sizes: list[Size]) -> None:
    from pipeline import load_recipe, train
    from pipeline.training.export import export_checkpoint

    texts = documents()
    for name, most_characters in CORPORA.items():
        with Path(f"{name}.jsonl").open("w") as file:
            while (left := most_characters - file.tell()) > 0:
                print(json.dumps({"text": next(texts)[: max(left, 100)]}), file=file)
    Path("recipe.yaml").write_text(COMMON)
    for size in sizes:
        stopped = f"stopped/{size.name}"
        train(load_recipe("recipe.yaml", [*size.overrides, f"run_dir={stopped}/run", "train.stop_at_step=1"]))
        export_checkpoint(f"{stopped}/run", Path(size.exported))
        plain.train(size.exported, size.block_size, size.blocks, 1, f"{stopped}/trainer")
    write_curves(max(size.report_runs for size in sizes))


def write_curves(runs: int, steps: int = 20_000) -> None:
    """Long runs for `report`: copies of a short one, whose lines of metrics are repeated."""
    from pipeline import load_recipe, train

    overrides = [*SIZES["small"].overrides, "data.validation=0.01", "run_dir=curves/0"]
    train(load_recipe("recipe.yaml", overrides))
    line = json.loads(Path("curves/0/metrics.jsonl").read_text().splitlines()[0])
    lines = (line | {"step": n, "tokens": n * line["tokens"], "loss": 3 + 5 / n**0.3} for n in range(1, steps + 1))
    Path("curves/0/metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    for number in range(1, runs):
        shutil.copytree("curves/0", f"curves/{number}")


def timed(feature: Feature, command: list[Any]) -> tuple[float, str]:
    from harness import run

    shutil.rmtree("scratch", ignore_errors=True)
    shutil.copytree(feature.copies, "scratch") if feature.copies else Path("scratch").mkdir()
    os.sync()
    finished = run([sys.executable, *command], {"PIPELINE_CACHE": "scratch/cache"} if feature.tokenizes else None)
    return finished.seconds, finished.output


def row(name: str, size: Size) -> str:
    feature = features(size)[name]

    def inside(who: str) -> tuple[float, float]:
        """The seconds of the process, and those of the call."""
        seconds, output = timed(feature, [__file__, name, "--sizes", size.name, "--inside", who])
        return seconds, float(output.rpartition("seconds=")[2].split()[0])

    command, call = timed(feature, ["-m", "pipeline", *feature.command])[0], inside("call")[1]
    cells = [name, size.name, f"{command:.1f}", f"{call:.2f}", "", "", "", ""]
    if feature.peer:
        script, peers_call = inside("peer")
        cells[4:] = f"{script:.1f}", f"{peers_call:.2f}", f"{script / command:.2f}x", f"{peers_call / call:.2f}x"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = list(features(SIZES["small"]))
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(known)}. By default all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--keep", type=Path, help="a folder to keep the inputs in, for the next time")
    parser.add_argument("--inside", choices=["call", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes = [SIZES[name] for name in options.sizes]
    if unknown := set(options.features) - set(known):
        parser.error(f"{unknown.pop()} is not one of {', '.join(known)}")
    if options.inside:
        feature = features(sizes[0])[options.features[0]]
        for library in OUR_IMPORTS if options.inside == "call" else PEER_IMPORTS.get(feature.command[0], MODEL):
            import_module(library)
        began = time.perf_counter()
        getattr(feature, options.inside)()
        print(f"seconds={time.perf_counter() - began}", flush=True)
        return

    from harness import describe_machine, scratch

    with scratch(options.keep):
        if not Path("curves").exists():
            write_inputs(list(SIZES.values()) if options.keep else sizes)
        print(describe_machine())
        print("\n| Feature | Input | Command | Call | Peer's script | Peer's call | Command's speed | Call's speed |")
        print(f"{'|---' * 8}|")
        for name in options.features or known:
            for size in sizes:
                print(row(name, size), flush=True)


if __name__ == "__main__":
    main()
