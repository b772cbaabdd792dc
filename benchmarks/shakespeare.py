"""The `shakespeare` recipes beside nanoGPT's CPU example: validation loss, and time from start to exit.

    python benchmarks/shakespeare.py tinyshakespeare.txt --nanogpt PATH_TO_A_CHECKOUT

Both train on the file's first 90% and validate on the rest. Our time includes tokenizing, validating on all of the
rest before and after, saving, exporting and sampling. nanoGPT's data is prepared beforehand.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import numpy as np
from harness import describe_machine, run, scratch, train_command
from peers import nanogpt_command, write_nanogpt_data

# The settings that nanoGPT's README gives for a CPU.
EXAMPLE = {"device": "cpu", "compile": False, "eval_iters": 20, "log_interval": 1, "block_size": 64, "batch_size": 12}
EXAMPLE |= {"n_layer": 4, "n_head": 4, "n_embd": 128, "max_iters": 2000, "lr_decay_iters": 2000, "dropout": 0.0}


def ours(recipe: str, text: Path, seed: int, *overrides: str) -> None:
    for folder in ("run", "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    finished = run(train_command(recipe, f"data.sources={text}", "run_dir=run", f"seed={seed}", *overrides))
    summary = json.loads(Path("run/summary.json").read_text())
    print(
        f"| {recipe}, seed {seed} | {summary['tokens']:,} | {finished.seconds:.1f} | {summary['val_loss']:.3f} |",
        flush=True,
    )


def nanogpt(text: Path, checkout: Path) -> None:
    letters, ids = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    write_nanogpt_data("shakespeare_char", *np.split(ids, [int(0.9 * len(ids))]), len(letters))
    finished = run(nanogpt_command(checkout, str(checkout / "config" / "train_shakespeare_char.py"), **EXAMPLE))
    loss = float(re.findall(r"val loss ([\d.]+)", finished.output)[-1])
    print(f"| nanoGPT | {2000 * 12 * 64:,} | {finished.seconds:.1f} | {loss:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=lambda path: Path(path).resolve())
    parser.add_argument("--nanogpt", type=lambda path: Path(path).resolve(), help="a checkout of karpathy/nanoGPT")
    parser.add_argument("--short", action="store_true", help="leave out the runs on nanoGPT's number of tokens")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| | Tokens | Seconds | Validation loss |\n|---|---|---|---|")
    with scratch():
        for seed in range(3):
            ours("shakespeare-speedrun", options.text, seed)
            ours("shakespeare", options.text, seed)
            if options.nanogpt and seed < 2:
                nanogpt(options.text, options.nanogpt)
        for seed in () if options.short else range(3):
            ours("shakespeare", options.text, seed, "train.tokens=1536000")


if __name__ == "__main__":
    main()
