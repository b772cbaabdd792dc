"""transformers' `run_clm.py` beside the recipe that `pipeline import run_clm` makes of the same flags.

    python benchmarks/against_run_clm.py PATH/TO/run_clm.py TEXT.txt

Give your own copy of the script, from examples/pytorch/language-modeling in transformers 5, and about 1 MB of text. The
script imports `evaluate`, so install that. Each program goes from the raw file to a saved model, with an empty cache,
once for each seed. Stock transformers then scores both models on the last tenth of the text, which neither has read.
"""

import argparse
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

from pipeline import load_recipe
from pipeline.importing.run_clm import import_run_clm
from pipeline.model.config import build_config
from pipeline.optimizers.optimizer import Optimizer
from pipeline.runs.journal import read_lines
from pipeline.terminal.display import table

VOCABULARY, BLOCK_SIZE, PEAK_LR = 2048, 128, 3e-3
END = "<|endoftext|>"
FLAGS = f"""--model_type gpt2 --tokenizer_name ./tokenizer --train_file train.txt --validation_file validation.txt
--config_overrides n_layer=2,n_head=2,n_embd=64,n_positions={BLOCK_SIZE},vocab_size={VOCABULARY} --do_train
--block_size {BLOCK_SIZE} --per_device_train_batch_size 8 --learning_rate {PEAK_LR} --weight_decay 0.1
--warmup_steps 0.05 --logging_steps 1"""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    memory_bytes: int
    learning_rates: list[float]
    decayed_shapes: list[tuple[int, ...]]
    """In the model's order. Trainer's saved optimizer doesn't name its parameters."""
    perplexity: float


def write_inputs(text: Path) -> None:
    lines = text.read_text(encoding="utf-8").splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    Path("train.txt").write_text("".join(lines[:cut]), encoding="utf-8")
    Path("validation.txt").write_text("".join(lines[cut:]), encoding="utf-8")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(lines[:cut], VOCABULARY, special_tokens=[END], show_progress=False)
    bpe.save("bpe.json")
    PreTrainedTokenizerFast(tokenizer_file="bpe.json", bos_token=END, eos_token=END).save_pretrained("tokenizer")


def measure(command: list[str], name: str) -> tuple[float, int]:
    """The seconds, and the peak of the proportional set size over all of its processes."""
    caches = {"HF_HOME": str(Path(f"{name}-hub").absolute()), "PIPELINE_CACHE": str(Path(f"{name}-cache").absolute())}
    environment = os.environ | caches | {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    log, began, peak = Path(f"{name}.log"), time.monotonic(), 0
    with log.open("w") as output:
        process = psutil.Popen([sys.executable, *command], stdout=output, stderr=subprocess.STDOUT, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{name} failed:\n{log.read_text()[-3000:]}")
    return time.monotonic() - began, peak


@torch.no_grad()
def perplexity(folder: Path) -> float:
    """As run_clm scores: blocks of the text, with no start token."""
    ids = torch.tensor(AutoTokenizer.from_pretrained("tokenizer")(Path("validation.txt").read_text("utf-8")).input_ids)
    blocks = ids[: len(ids) // BLOCK_SIZE * BLOCK_SIZE].view(-1, BLOCK_SIZE)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    nats = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in blocks.split(32))
    return math.exp(nats / len(blocks))


def with_run_clm(script: Path, flags: list[str], name: str) -> Outcome:
    seconds, memory_bytes = measure([str(script), *flags, "--output_dir", name], name)
    state = json.loads(Path(name, "trainer_state.json").read_text())
    rates = [line["learning_rate"] for line in state["log_history"] if "learning_rate" in line]
    saved = torch.load(Path(name, f"checkpoint-{state['global_step']}", "optimizer.pt"), weights_only=True)
    decayed = [index for group in saved["param_groups"] if group["weight_decay"] for index in group["params"]]
    shapes = [tuple(saved["state"][index]["exp_avg"].shape) for index in decayed]
    return Outcome(seconds, memory_bytes, rates, shapes, perplexity(Path(name)))


def with_pipeline(flags: list[str], name: str) -> Outcome:
    processes = max(1, torch.cuda.device_count())  # Trainer uses every GPU that it sees.
    Path(f"{name}.yaml").write_text(yaml.safe_dump(import_run_clm([*flags, "--output_dir", name], processes).recipe))
    seconds, memory_bytes = measure(["-m", "pipeline", "train", f"{name}.yaml"], name)
    recipe, model = load_recipe(f"{name}.yaml"), AutoModelForCausalLM.from_pretrained(Path(name, "model"))
    optimizer = Optimizer(model, build_config(recipe.model, BLOCK_SIZE, VOCABULARY, 0), recipe.optimizer, None)
    groups = zip(optimizer.groups, optimizer.names, strict=True)
    decayed = {parameter for group, names in groups if group["weight_decay"] for parameter in names}
    shapes = [tuple(value.shape) for parameter, value in model.named_parameters() if parameter in decayed]
    rates = [line["lr"] for line in read_lines(Path(name, "metrics.jsonl"))]
    return Outcome(seconds, memory_bytes, rates, shapes, perplexity(Path(name, "model")))


def schedule_gap(theirs: list[float], ours: list[float]) -> float:
    """The most that they differ at the same share of the run, over the peak."""
    nearest = (ours[min(len(ours) - 1, round(step * len(ours) / len(theirs)))] for step in range(len(theirs)))
    return max(abs(their - our) for their, our in zip(theirs, nearest, strict=True)) / PEAK_LR


def report(theirs: list[Outcome], ours: list[Outcome]) -> None:
    rows = [["", "steps", "decayed tensors", "perplexity by seed", "mean", "median seconds", "peak MB"]]
    for name, outcomes in (("run_clm", theirs), ("pipeline", ours)):
        perplexities = [each.perplexity for each in outcomes]
        rows.append(
            [
                name,
                str(len(outcomes[0].learning_rates)),
                str(len(outcomes[0].decayed_shapes)),
                " ".join(f"{value:.1f}" for value in perplexities),
                f"{statistics.mean(perplexities):.1f}",
                f"{statistics.median(each.seconds for each in outcomes):.1f}",
                f"{max(each.memory_bytes for each in outcomes) / 1e6:.0f}",
            ]
        )
    print(table(rows))
    their_rates, our_rates = theirs[0].learning_rates, ours[0].learning_rates
    print(f"Steps differ by {len(our_rates) / len(their_rates) - 1:+.1%}.")
    print(f"The schedules differ by at most {schedule_gap(their_rates, our_rates):.1%} of the peak.")
    is_same = theirs[0].decayed_shapes == ours[0].decayed_shapes
    print(f"The decayed parameters are {'the same' if is_same else 'NOT the same'}.")
    low, high = min(each.perplexity for each in theirs), max(each.perplexity for each in theirs)
    mean = statistics.mean(each.perplexity for each in ours)
    where = "below" if mean < low else "above" if mean > high else "within"
    print(f"Our mean perplexity is {where} the spread of run_clm's seeds, {low:.1f} to {high:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, help="run_clm.py")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    script, text = arguments.script.resolve(strict=True), arguments.text.resolve(strict=True)
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    theirs, ours = [], []
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(text)
        for seed in range(arguments.seeds):
            flags = [*shlex.split(FLAGS), "--num_train_epochs", str(arguments.epochs), "--seed", str(seed)]
            theirs.append(with_run_clm(script, flags, f"run_clm-{seed}"))
            ours.append(with_pipeline(flags, f"pipeline-{seed}"))
    report(theirs, ours)


if __name__ == "__main__":
    main()
