"""`ladder`'s forecasts beside the real losses, for three recipes that its method was not developed on.

    python benchmarks/ladder.py tinyshakespeare.txt

Every run trains in this process, since for runs this small the imports would take longer than the training.
"""

import argparse
from contextlib import chdir
from pathlib import Path

from harness import describe_machine, scratch

from pipeline import load_recipe, train
from pipeline.experiments.ladder import ladder, make_ladder
from pipeline.report.forecast import LadderResult
from pipeline.runs.folder import RunFolder

QUIET = ["trackers=[]", "eval={samples: 0, every_steps: null, max_tokens: 32768}", "train.compile=false"]


def recipes(text: Path) -> dict[str, tuple[str, list[str]]]:
    adamw = "optimizer={name: adamw, lr: 3e-3, betas: [0.9, 0.99], schedule: cosine, warmup_steps: 50}"
    python = "data={sources: [{files: 'python://stdlib', max_tokens: 3M}], tokenizer: {train: 2048, sample_bytes: 4M}}"
    return {
        "muon": ("shakespeare", [f"data.sources={text}"]),
        "adamw": (
            "shakespeare",
            [
                f"data.sources={text}",
                "model={n_layer: 3, n_embd: 96}",
                "train={tokens: 768K, batch_tokens: 768}",
                adamw,
            ],
        ),
        "llama": ("llama-tiny", [python, "train.steps=400", "train.batch_tokens=1024"]),
    }


def climb(recipe: str, overrides: list[str], budget: float, output: str) -> LadderResult:
    for run in make_ladder(recipe, overrides, budget, output).runs:
        run.write_recipe()
        train(run.recipe)
    return ladder(recipe, overrides, budget=budget, output=output)


def seconds(run_dir: str) -> float:
    return RunFolder(Path(run_dir)).read_summary()["seconds"]


def row(name: str, result: LadderResult) -> str:
    forecast, actual = result.forecast, result.recipe.val_loss
    time_share = sum(seconds(rung.run_dir) for rung in result.rungs) / seconds(result.recipe.run_dir)
    cells = [name, f"{result.spent:.3f}", f"{time_share:.2f}", f"{forecast.val_loss:.3f}"]
    cells += [f"{forecast.low:.3f} to {forecast.high:.3f}", f"{actual:.3f}", f"{forecast.val_loss / actual - 1:+.1%}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=list(recipes(Path())), help="by default all three")
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.25, 0.01])
    parser.add_argument("--best", action="store_true", help="also train the size that the first budget finds best")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in, and to carry on from")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| Recipe | FLOPs | Time | Forecast | Interval | Actual | Error |\n{'|---' * 7}|")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    with chdir(options.keep) if options.keep else scratch():
        for name in options.only or recipes(options.text):
            recipe, overrides = recipes(options.text)[name]
            overrides = [*overrides, *QUIET, f"run_dir={name}"]
            train(load_recipe(recipe, overrides))
            results = [climb(recipe, overrides, budget, f"{name}-{budget}") for budget in options.budgets]
            print(*(row(name, result) for result in results), sep="\n", flush=True)
            if options.best:
                best = results[0].best_size
                actual = train(load_recipe(recipe, [*overrides, *best.overrides, f"run_dir={name}-best"])).summary
                label = f"{name}, best size: n_embd {best.n_embd}, {best.tokens:,} tokens"
                error = best.val_loss / actual["val_loss"] - 1
                print(f"| {label} | | | {best.val_loss:.3f} | | {actual['val_loss']:.3f} | {error:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
