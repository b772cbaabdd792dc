"""`ladder`'s forecasts beside the real losses.

    python benchmarks/ladder.py tinyshakespeare.txt wikitext2-raw-test.txt

The method was developed on the recipes of `--tuning`. The others are only for scoring it: once a result of theirs has
led to a change, they belong with those. Every run is trained as `sweeps.py` says.
"""

import argparse
import statistics
import sysconfig
from pathlib import Path

from harness import describe_machine
from sweeps import QUIET, trainer

from pipeline import load_recipe
from pipeline.experiments.grid import make_run
from pipeline.experiments.ladder import ladder, make_ladder
from pipeline.runs.folder import RunFolder

ADAMW = "optimizer={name: adamw, lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0.1, schedule: cosine}"
ADAMW_WSD = "optimizer={name: adamw, lr: 2e-3, schedule: wsd, decay_fraction: 0.3}"


def recipes(plays: Path, wiki: Path, tuning: bool) -> dict[str, list[str]]:
    """Each as overrides of `tiny`, which is GPT-2 with Muon and `wsd`."""
    packages = sysconfig.get_path("purelib")
    sympy, pandas, networkx, sklearn, mypy = (
        f"{packages}/{name}/**/*.py" for name in ("sympy", "pandas", "networkx", "sklearn", "mypy")
    )
    python, headers = "python://stdlib", f"{packages}/torch/include/c10/**/*.h"

    def run(text: object, vocabulary: int | None, shape: tuple[str, int, int], steps: int, batch: int) -> list[str]:
        tokenizer = f"{{train: {vocabulary}}}" if vocabulary else "bytes"
        return [
            "small_corpus=null",
            f"data={{sources: '{text}', tokenizer: {tokenizer}, validation: 0.05}}",
            "model={{architecture: {}, n_layer: {}, n_embd: {}}}".format(*shape),
            f"train={{steps: {steps}, batch_tokens: {batch}}}",
        ]

    if tuning:
        return {
            "the demo": [],
            "plays, bytes, Muon": run(plays, None, ("gpt2", 4, 128), 400, 1024),
            "plays, bytes, AdamW": [*run(plays, None, ("gpt2", 3, 96), 800, 768), ADAMW],
            "plays, BPE, Qwen3": run(plays, 1024, ("qwen3", 2, 128), 300, 1024),
            "Python, BPE, Llama": run(python, 2048, ("llama", 3, 128), 400, 1024),
            "Python, bytes, Llama": run(python, None, ("llama", 2, 96), 1000, 1024),
            "Python, BPE, AdamW": [*run(python, 4096, ("gpt2", 2, 128), 400, 1024), ADAMW_WSD],
            "SymPy, BPE, Muon": run(sympy, 512, ("gpt2", 2, 96), 600, 2048),
            "WikiText, bytes, GPT-2, Muon": run(wiki, None, ("gpt2", 3, 128), 600, 1024),
            "WikiText, bytes, Llama, AdamW": [*run(wiki, None, ("llama", 2, 112), 700, 1024), ADAMW],
            "WikiText, BPE, GPT-2, AdamW with `wsd`": [*run(wiki, 2048, ("gpt2", 2, 128), 400, 1024), ADAMW_WSD],
            "pandas, BPE, Qwen3, Muon": run(pandas, 1024, ("qwen3", 3, 96), 400, 2048),
            "pandas, bytes, GPT-2, Muon": run(pandas, None, ("gpt2", 2, 160), 600, 1024),
            "pandas, BPE, GPT-2, AdamW": [*run(pandas, 4096, ("gpt2", 3, 96), 600, 1024), ADAMW],
            "C++, BPE, Llama, Muon": run(headers, 2048, ("llama", 2, 128), 450, 1024),
            "C++, bytes, Qwen3, AdamW with `wsd`": [*run(headers, None, ("qwen3", 4, 96), 600, 1024), ADAMW_WSD],
        }
    return {
        "NetworkX, bytes, GPT-2, Muon": run(networkx, None, ("gpt2", 3, 112), 700, 1024),
        "NetworkX, BPE, Llama, AdamW with `wsd`": [*run(networkx, 1024, ("llama", 3, 96), 600, 1024), ADAMW_WSD],
        "scikit-learn, BPE, GPT-2, Muon": run(sklearn, 2048, ("gpt2", 2, 112), 400, 2048),
        "scikit-learn, bytes, Qwen3, Muon": run(sklearn, None, ("qwen3", 2, 128), 600, 1024),
        "mypy, BPE, GPT-2, AdamW": [*run(mypy, 512, ("gpt2", 2, 144), 700, 1024), ADAMW],
        "mypy, bytes, Llama, AdamW": [*run(mypy, None, ("llama", 3, 80), 900, 1024), ADAMW],
        "Shakespeare, bytes, Llama, Muon": run(plays, None, ("llama", 3, 96), 700, 1024),
        "WikiText, BPE, Qwen3, Muon": run(wiki, 512, ("qwen3", 3, 112), 500, 1024),
    }


def seconds(run_dir: str) -> float:
    return RunFolder(Path(run_dir)).read_summary()["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plays", type=lambda path: Path(path).resolve())
    parser.add_argument("wiki", type=lambda path: Path(path).resolve())
    parser.add_argument("--tuning", action="store_true", help="the recipes that are for developing the method")
    parser.add_argument("--budget", type=float, default=0.25)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in, and to carry on from")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| Recipe | FLOPs | Time | Forecast | Interval | Actual | Error |\n{'|---' * 7}|")
    errors = []
    with trainer(options.keep) as train_all:
        for name, overrides in recipes(options.plays, options.wiki, options.tuning).items():
            overrides = [*overrides, *QUIET, "eval.max_tokens=32768"]
            whole = make_run(load_recipe("tiny", overrides), {"recipe": name}, 0, Path("whole"))
            overrides, output = [*overrides, f"run_dir='{whole.recipe.run_dir}'"], f"{whole.name}-{options.budget}"
            train_all([whole, *reversed(make_ladder("tiny", overrides, options.budget, output).runs)])
            result = ladder("tiny", overrides, budget=options.budget, output=output)
            forecast, actual = result.forecast, result.recipe.val_loss
            errors.append(forecast.val_loss / actual - 1)
            time_share = sum(seconds(rung.run_dir) for rung in result.rungs) / seconds(result.recipe.run_dir)
            cells = [name, f"{result.spent:.3f}", f"{time_share:.2f}", f"{forecast.val_loss:.3f}"]
            cells += [f"{forecast.low:.3f} to {forecast.high:.3f}", f"{actual:.3f}", f"{errors[-1]:+.1%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nThe median error is {statistics.median(map(abs, errors)):.1%}, and the worst {max(errors, key=abs):+.1%}."
    )


if __name__ == "__main__":
    main()
