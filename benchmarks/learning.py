"""Short runs: sweeps of the settings that `shakespeare-speedrun` rests on, and of learning rates over widths.

    python benchmarks/learning.py tinyshakespeare.txt bytes bpe width

Each study is some sweeps, trained as `sweeps.py` says.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from harness import describe_machine
from sweeps import Sweep, trainer

STDLIB = "data={sources: ['python://stdlib'], tokenizer: {train: 8192}, block_size: 128, validation: 0.02}"
TEN_MILLION = [STDLIB, "model={n_layer: 6, n_head: 5, n_embd: 320}", "train.batch_tokens=1024", "eval.max_tokens=16384"]


def on_bytes(text: Path) -> Iterator[Sweep]:
    """`shakespeare-speedrun`, less one setting and then less both."""
    data, no_fraction = f"data.sources={text}", "optimizer.position_lr_fraction=1"
    yield Sweep("local", "shakespeare-speedrun", [data], ["optimizer.position_lr_fraction=0.1,1"], 3)
    yield Sweep("normal", "shakespeare-speedrun", [data, no_fraction, "model.init=normal"], [], 3)


def on_bpe(text: Path) -> Iterator[Sweep]:
    """10M parameters on Python's source: AdamW, and the speedrun's settings on half the tokens."""
    adamw = "optimizer={name: adamw, betas: [0.9, 0.95], weight_decay: 0.1, warmup_steps: 20, position_lr_fraction: 1}"
    plain = ["model={init: normal, initializer_range: 0.02}", "train.steps=320", adamw]
    yield Sweep("adamw", "shakespeare-speedrun", [*TEN_MILLION, *plain], ["optimizer.lr=5e-4,1e-3,2e-3"])
    # Tuned with 3 layers of width 192, against a tenth of the training text.
    tuned = "optimizer={muon_lr: 0.015, muon_momentum: 0.85, lr: 1e-2, base_width: 192}"
    half = [*TEN_MILLION, "model.initializer_range=0.03", "train.steps=160", tuned]
    yield Sweep("speedrun", "shakespeare-speedrun", half, [], 2)
    yield Sweep("muon", "shakespeare-speedrun", [*half, "model.init=normal", "optimizer.position_lr_fraction=1"], [], 2)


def over_widths(text: Path) -> Iterator[Sweep]:
    """Two layers, with heads of one size. Under Muon both learning rates double together."""
    small = [f"data.sources={text}", "model.n_layer=2", "train.steps=200", "train.batch_tokens=512"]
    small += ["eval.max_tokens=16384", "model.initializer_range=0.08", "optimizer.warmup_steps=20"]
    adamw = [f"{{name: adamw, betas: [0.9, 0.95], lr: {2e-3 * 2**n}}}" for n in range(-1, 5)]
    muon = [f"{{muon_lr: {5e-3 * 2**n}, lr: {2.5e-3 * 2**n}}}" for n in range(5)]
    for width in (32, 64, 128, 256):
        model = [*small, f"model={{n_embd: {width}, n_head: {width // 16}}}"]
        scaled = [*model, "optimizer.base_width=32"]
        yield Sweep(f"adamw-{width}", "shakespeare", scaled, [f"optimizer={','.join(adamw[1:])}"])
        yield Sweep(f"muon-{width}", "shakespeare", scaled, [f"optimizer={','.join(muon)}"])
    yield Sweep("adamw-256-unscaled", "shakespeare", model, [f"optimizer={','.join(adamw[:5])}"])


STUDIES = {"bytes": on_bytes, "bpe": on_bpe, "width": over_widths}


def report(each: Sweep) -> None:
    for arm in each.grid().arms:
        summaries = [run.folder.read_summary() for run in arm.runs]
        losses = ", ".join(f"{summary['val_loss']:.3f}" for summary in summaries)
        seconds = statistics.mean(summary["seconds"] for summary in summaries)
        print(f"| {each.name} | {arm.name} | {summaries[0]['tokens']:,} | {losses} | {seconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=lambda path: Path(path).resolve())
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in, and to carry on from")
    options = parser.parse_args()
    print(f"{describe_machine()}\n\n| Sweep | Setting | Tokens | Validation loss by seed | Seconds |\n{'|---' * 5}|")
    with trainer(options.keep) as train_all:
        for study in options.studies:
            sweeps = list(STUDIES[study](options.text))
            train_all(sweeps)
            for each in sweeps:
                report(each)


if __name__ == "__main__":
    main()
