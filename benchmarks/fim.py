"""Whether `fim` teaches a small model of Python's standard library to fill gaps, and what it costs in perplexity.

    python benchmarks/fim.py
    python benchmarks/fim.py --steps 3200 --seeds 3

Each gap is one whole line of a held-out file, with the lines around it. Its loss is that of the line's own tokens, in
bits per byte, given either the text before it or the text on both sides. To show that the model reads the suffix, it is
also given one from another gap. Every model has the same tokenizer, and is validated from left to right.
"""

import argparse
import math
import random
from dataclasses import dataclass
from statistics import mean

import numpy as np
from harness import describe_machine, scratch
from torch.nn.functional import cross_entropy

from pipeline import evaluate, load_recipe, train
from pipeline.evaluation.inputs import load
from pipeline.evaluation.predictor import Predictor, batches
from pipeline.evaluation.windows import Window
from pipeline.model.loading import LoadedModel
from pipeline.recipe import Recipe
from pipeline.runs.lineage import prepare_corpus
from pipeline.store import marks
from pipeline.terminal.console import stderr
from pipeline.tokenization.fim_markers import OUR_MARKERS

GAPS, LINES_BEFORE, LINES_AFTER = 1000, 3, 3
HEADER = ["fim", "Validation perplexity", "Gap, from the prefix", "With the suffix", "With a wrong suffix"]


@dataclass(frozen=True)
class MissingLine:
    prefix: str
    line: str
    suffix: str


def recipe_for(share: float, seed: int, options: argparse.Namespace) -> Recipe:
    settings = {
        "run_dir": f"fim-{share}-seed-{seed}",
        "seed": seed,
        "data.sources.0.fim": share,
        "data.tokenizer": {"train": 2048, "sample_bytes": "5M", "special_tokens": list(OUR_MARKERS)},
        "train.steps": options.steps,
        "eval": {"every_steps": options.steps, "samples": 0, "max_tokens": "100K"},
        "trackers": [],
    }
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return load_recipe(options.recipe, [*overrides, *options.overrides])


def missing_lines(recipe: Recipe) -> list[MissingLine]:
    """A fixed sample of those that fit in a block, with the lines around them."""
    corpus, gaps = prepare_corpus(recipe), []
    for _, tokens in corpus.sets[0].stream.each_document():
        lines = corpus.tokenizer.decode(tokens[1:] & marks.ID).splitlines(keepends=True)
        for at in range(LINES_BEFORE, len(lines) - LINES_AFTER):
            before, after = lines[at - LINES_BEFORE : at], lines[at + 1 : at + 1 + LINES_AFTER]
            if lines[at].strip():
                gaps.append(MissingLine("".join(before), lines[at], "".join(after)))
    random.Random(0).shuffle(gaps)
    room = recipe.data.block_size - 8
    return [gap for gap in gaps[: 4 * GAPS] if len(corpus.tokenizer.encode(gap.prefix + gap.line + gap.suffix)) < room][
        :GAPS
    ]


def bits_per_byte(model: LoadedModel, gaps: list[MissingLine], suffixes: list[str] | None) -> float:
    """Of the missing lines without their indentation and line break, which give away little and are tokenized oddly."""
    tokenizer, windows, size = model.tokenizer, [], 0
    assert tokenizer.fim_markers
    for number, gap in enumerate(gaps):
        known = tokenizer.encode(gap.prefix + gap.line[: len(gap.line) - len(gap.line.lstrip())].removesuffix(" "))
        wanted = tokenizer.encode(" " * gap.line.startswith(" ") + gap.line.strip())
        if suffixes:
            suffix = tokenizer.encode(f"\n{suffixes[number]}")[
                : model.model.config.max_position_embeddings - 3 - len(known) - len(wanted)
            ]
            known = tokenizer.fim_markers.prompt(known, suffix)
        windows.append(Window(np.array(known + wanted), scored=len(wanted)))
        size += len(tokenizer.decode(wanted).encode())
    windows.sort(key=lambda window: len(window.tokens), reverse=True)
    predictor, nats = Predictor(model.model), 0.0
    for batch in batches(windows, lambda window: len(window.tokens), predictor.pass_tokens):
        nats += sum(float(cross_entropy(*scored, reduction="sum")) for scored in predictor.scored_logits(batch))
    return nats / math.log(2) / size


def measure(recipe: Recipe) -> list[float]:
    with stderr.capture():
        train(recipe)
        model, gaps = load(recipe.run_dir), missing_lines(recipe)
        perplexity = evaluate(model).perplexity
    assert perplexity
    suffixes = [gap.suffix for gap in gaps]
    return [perplexity, *(bits_per_byte(model, gaps, each) for each in (None, suffixes, suffixes[1:] + suffixes[:1]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default="llama-tiny", help="a shipped recipe")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.5], help="values of fim")
    parser.add_argument("--seeds", type=int, default=1, help="each figure is the mean of so many runs")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    with scratch():
        for share in options.shares:
            runs = [measure(recipe_for(share, seed, options)) for seed in range(options.seeds)]
            perplexity, *bits = map(mean, zip(*runs, strict=True))
            print(f"| {share:g} | {perplexity:.2f} | {' | '.join(f'{each:.3f}' for each in bits)} |", flush=True)


if __name__ == "__main__":
    main()
