"""Whether `fim` teaches a small model of Python's standard library to fill gaps, and what it costs in perplexity.

    python benchmarks/fim.py
    python benchmarks/fim.py --steps 8000 --seeds 3

Each gap is one line of a held-out file. A model is given the three lines before it, or also the three after it. To show
that it reads those, it is also given another gap's. The losses are in bits per byte: of the whole line, and of the
names in it that the suffix has and the prefix has not. Every model has the same tokenizer, and is validated from left
to right.
"""

import argparse
import math
import random
import re
from dataclasses import dataclass
from statistics import mean

import numpy as np
import torch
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
from pipeline.tokenization.tokenizer import Tokenizer

GAPS, LINES_AROUND = 1000, 3
NAME = re.compile(r"[A-Za-z_]\w{2,}")


@dataclass(frozen=True)
class MissingLine:
    prefix: list[int]
    line: list[int]
    suffix: list[int]
    is_new_name: list[bool]
    """For each token of the line, whether it is part of a name that only the suffix has."""

    @classmethod
    def of(cls, before: str, line: str, after: str, tokenizer: Tokenizer) -> "MissingLine":
        """It begins and ends where tokens do, which is what a model without `fim` has seen."""
        text = " " * line.startswith(" ") + line.strip()
        before += line[: len(line) - len(line.lstrip())].removesuffix(" ")
        new, in_names = set(NAME.findall(after)) - set(NAME.findall(before)), set[int]()
        for name in NAME.finditer(text):
            if name[0] in new:
                new.remove(name[0])
                in_names.update(range(*name.span()))
        encoded = tokenizer.backend.encode(text)
        is_new_name = [stop - 1 in in_names for _, stop in encoded.offsets]
        return cls(tokenizer.encode(before), encoded.ids, tokenizer.encode(f"\n{after}"), is_new_name)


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
    return load_recipe(options.recipe, [*(f"{key}={value}" for key, value in settings.items()), *options.overrides])


def missing_lines(recipe: Recipe) -> list[MissingLine]:
    """A fixed sample of those that fit in a block, with the lines around them."""
    corpus, texts = prepare_corpus(recipe), []
    for _, tokens in corpus.sets[0].stream.each_document():
        lines = corpus.tokenizer.decode(tokens[1:] & marks.ID).splitlines(keepends=True)
        for at in range(LINES_AROUND, len(lines) - LINES_AROUND):
            if lines[at].strip():
                texts.append(
                    ("".join(lines[at - LINES_AROUND : at]), lines[at], "".join(lines[at + 1 :][:LINES_AROUND]))
                )
    random.Random(0).shuffle(texts)
    gaps = [MissingLine.of(*each, corpus.tokenizer) for each in texts[: 2 * GAPS]]
    return [gap for gap in gaps if len(gap.prefix + gap.line + gap.suffix) + 3 <= recipe.data.block_size][:GAPS]


def bits_per_byte(model: LoadedModel, gaps: list[MissingLine], prompts: list[list[int]]) -> list[float]:
    """Of the whole lines, and of their new names."""
    windows = [Window(np.array(ids + gap.line), scored=len(gap.line)) for ids, gap in zip(prompts, gaps, strict=True)]
    predictor, losses = Predictor(model.model), []
    for batch in batches(windows, lambda window: len(window.tokens), predictor.pass_tokens):
        losses += [cross_entropy(*scored, reduction="none").cpu() for scored in predictor.scored_logits(batch)]
    bits = torch.cat(losses).numpy() / math.log(2)
    sizes = model.tokenizer.token_bytes[[token for gap in gaps for token in gap.line]]
    in_names = np.concatenate([gap.is_new_name for gap in gaps])
    return [float(bits.sum() / sizes.sum()), float(bits[in_names].sum() / sizes[in_names].sum())]


def measure(recipe: Recipe) -> dict[str, list[float]]:
    """By what the model is given: its validation perplexity, and its two losses."""
    with stderr.capture():
        train(recipe)
        model, gaps = load(recipe.run_dir), missing_lines(recipe)
        perplexity = evaluate(model).perplexity
    markers = model.tokenizer.fim_markers
    assert perplexity and markers
    others = [other.suffix[: len(gap.suffix)] for gap, other in zip(gaps, [*gaps[1:], gaps[0]], strict=True)]
    prompts = {
        "the prefix": [gap.prefix for gap in gaps],
        "both sides": [markers.prompt(gap.prefix, gap.suffix) for gap in gaps],
        "a wrong suffix": [markers.prompt(gap.prefix, other) for gap, other in zip(gaps, others, strict=True)],
    }
    return {given: [perplexity, *bits_per_byte(model, gaps, each)] for given, each in prompts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default="llama-tiny", help="a shipped recipe")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.5], help="values of fim")
    parser.add_argument("--seeds", type=int, default=1, help="each figure is the mean of so many runs")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| fim | Validation perplexity | Given | The line | Its new names |\n{'|---' * 5}|")
    with scratch():
        for share in options.shares:
            runs = [measure(recipe_for(share, seed, options)) for seed in range(options.seeds)]
            for given in runs[0]:
                perplexity, line, names = map(mean, zip(*(run[given] for run in runs), strict=True))
                print(f"| {share:g} | {perplexity:.2f} | {given} | {line:.3f} | {names:.3f} |", flush=True)


if __name__ == "__main__":
    main()
