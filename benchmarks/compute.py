"""Loss for compute: `gpt2-small` cut down and trained on 20 tokens a parameter, against `speedrun` on fewer FLOPs.

    python benchmarks/compute.py baseline rates speedrun parts wider local [--text GLOB ...]

`speedrun` is as it is shipped, and is given only a size, a batch and a length. By default the text is the source of
some installed packages. `speedrun` was tuned on other packages, which `--tuning` trains on instead. FLOPs are those of
matrix products: the model's as `plan` counts them, and the optimizer's as torch counts them in a real step. Every run
is trained as `sweeps.py` says.
"""

import argparse
import statistics
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from harness import describe_machine
from sweeps import Sweep, trainer
from torch.utils.flop_counter import FlopCounterMode

from pipeline import Recipe
from pipeline.experiments.proxy_runs import Scaled
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.optimizers.muon import orthogonalize_layers
from pipeline.optimizers.optimizer import Optimizer
from pipeline.planning.inputs import planned_config

SCORED, TUNING = ("torch", "pandas", "sklearn"), ("sympy", "scipy", "networkx", "deepspeed", "mypy")
BATCH, TOKENS = 4096, 20 * 558_144
SMALL = ["model={n_layer: 4, n_head: 3, n_embd: 96}", f"train={{batch_tokens: {BATCH}, compile: true}}"]
WIDER = ["model={n_layer: 6, n_head: 3, n_embd: 192}", "train={batch_tokens: 8192, tokens: 2M}"]
# Each replaces one part of `speedrun`, with the settings that go with that part.
PARTS = {
    "normal": ["model.init=normal"],
    "tied": ["model.tie_word_embeddings=true"],
    "adamw": ["optimizer={name: adamw, lr: 6e-3, weight_decay: 0.1, warmup_steps: 100}"],
}


def flops(recipe: Recipe) -> int:
    config, _ = planned_config(recipe)
    model = fill(empty_model(config.to_transformers()), initial_weights(config, 0))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = Optimizer(model, config, recipe.optimizer, lambda stack, role, _: orthogonalize_layers(stack, role))
    with FlopCounterMode(display=False) as step:
        optimizer.step()
    whole = Scaled(recipe, config)
    return whole.flops + whole.steps * step.get_total_flops()


class Studies:
    def __init__(self, files: Sequence[str], seeds: int) -> None:
        data = f"sources: [{{name: text, files: {files}}}], validation: 0.02, dedup: true, tokenizer: {{train: 1024}}"
        self._small = [f"data={{{data}, block_size: 128}}", "eval={max_tokens: 262144, subset: spread}", *SMALL]
        gpt2 = [*self._small, f"train.tokens={TOKENS}", "optimizer={lr: 6e-3, warmup_steps: 100}"]
        self._baseline, self._seeds = Sweep("baseline", "gpt2-small", gpt2, ["optimizer.lr=6e-3"], seeds), seeds
        self.baseline_flops = flops(self._baseline.grid().runs[0].recipe)

    def baseline(self) -> Iterator[Sweep]:
        yield self._baseline

    def rates(self) -> Iterator[Sweep]:
        """The baseline at half and twice its learning rate."""
        yield replace(self._baseline, vary=["optimizer.lr=3e-3,1.2e-2"], seeds=1)

    def speedrun(self) -> Iterator[Sweep]:
        yield self._on_share("speedrun", 1 / 5)

    def parts(self) -> Iterator[Sweep]:
        yield from (self._on_share(name, 1 / 5, changes) for name, changes in PARTS.items())

    def wider(self) -> Iterator[Sweep]:
        """Whether the initial weights gain at another size, batch and length too."""
        yield Sweep("wider", "speedrun", [*self._small, *WIDER], ["model.init=local,normal"], self._seeds)

    def local(self) -> Iterator[Sweep]:
        yield Sweep("local", "gpt2-small", [*self._baseline.overrides, "model.init=local"], seeds=self._seeds)

    def _on_share(self, name: str, share: float, changes: Sequence[str] = ()) -> Sweep:
        """`speedrun`, for as many steps as that share of the baseline's FLOPs pays for."""

        def lasting(steps: int) -> Sweep:
            return Sweep(name, "speedrun", [*self._small, *changes, f"train.steps={steps}"], seeds=self._seeds)

        return lasting(int(share * self.baseline_flops / flops(lasting(1).grid().runs[0].recipe)))


def report(each: Sweep, baseline_flops: int) -> None:
    for arm in each.grid().arms:
        summaries = [run.folder.read_summary() for run in arm.runs]
        cells = [
            " ".join([each.name, *(f"{key}={value}" for key, value in arm.settings.items())]),
            f"{summaries[0]['parameters']:,}",
            f"{summaries[0]['tokens']:,}",
            f"{flops(arm.runs[0].recipe) / baseline_flops:.3f}",
            ", ".join(f"{summary['val_loss']:.3f}" for summary in summaries),
            f"{statistics.mean(summary['seconds'] for summary in summaries):.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=["baseline", "rates", "speedrun", "parts", "wider", "local"])
    parser.add_argument("--text", nargs="+", type=lambda glob: str(Path(glob).absolute()), help="20 MB or more")
    parser.add_argument("--tuning", action="store_true", help="train on the text that is for trying settings")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in, and to carry on from")
    options = parser.parse_args()
    packages = [f"{sysconfig.get_path('purelib')}/{name}/**/*.py" for name in (TUNING if options.tuning else SCORED)]
    with trainer(options.keep) as train_all:
        studies = Studies(options.text or packages, options.seeds)
        sweeps = [each for name in options.studies for each in getattr(studies, name)()]
        train_all(sweeps)
        runs = [run for each in sweeps for run in each.grid().runs]
        assert len({run.folder.read_summary()["val_fingerprint"] for run in runs}) == 1, "scored on different tokens"
        print(f"{describe_machine()}\nThe baseline takes {studies.baseline_flops:.3g} FLOPs.\n")
        print(f"| Run | Parameters | Tokens | FLOPs | Validation loss by seed | Seconds |\n{'|---' * 6}|")
        for each in sweeps:
            report(each, studies.baseline_flops)


if __name__ == "__main__":
    main()
