"""What the training benchmarks share: a corpus that needs no download, and running a command while watching it."""

import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.corpus.prepared import OneStream
from pipeline.data.mixture import Mixture
from pipeline.data.order import CursorOrder
from pipeline.data.state import UNREAD, Cutting
from pipeline.recipe.shipped import LAUNCH
from pipeline.runs.journal import read_lines
from pipeline.runtime.processes import Processes
from pipeline.store.stream import TokenStream

GPT2_VOCABULARY = 50257


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int
    """The resident size of its largest process."""


@contextmanager
def scratch(keep: Path | None = None) -> Iterator[None]:
    """A working directory with a token cache of its own: `keep`, or a temporary one."""
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    with nullcontext(keep.resolve()) if keep else TemporaryDirectory() as folder, chdir(folder):
        os.environ["PIPELINE_CACHE"] = f"{folder}/cache"
        yield


def run(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> Finished:
    with TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env={**os.environ, **(environment or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output[-4000:]}")
    return Finished(output, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def train_command(*arguments: Any, engine: str = "single", processes: int = 1) -> list[str]:
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        LAUNCH / f"{engine}.yaml",
        "--num_processes",
        processes,
    ]
    return [
        sys.executable,
        *map(str, [*([] if engine == "single" else launcher), "-m", "pipeline", "train", *arguments]),
    ]


def step_seconds(run_dir: str | Path, warm_up: int) -> list[float]:
    """From the end of one step to the end of the next, so loading and logging count too."""
    lines = list(read_lines(Path(run_dir, "metrics.jsonl")))
    return [lines[0]["tokens"] / line["tokens_per_second"] for line in lines[warm_up:]]


def write_recipe(
    layers: int, width: int, vocabulary: int, block_size: int, model: Mapping[str, Any] | None = None, **train: Any
) -> Path:
    """A recipe on random words. With GPT-2's number of them, each is one token of a tokenizer made here."""
    if not Path("corpus.txt").exists():
        words = np.random.default_rng(0).zipf(1.2, 1_000_000) % (GPT2_VOCABULARY - 1)
        Path("corpus.txt").write_text(" ".join(f"w{word}" for word in words))
        _write_tokenizer(Path("tokenizer"))
    tokenizer = {257: "bytes", GPT2_VOCABULARY: "tokenizer"}[vocabulary]
    recipe = {
        "data": {"sources": "corpus.txt", "tokenizer": tokenizer, "block_size": block_size, "validation": 0},
        "model": {"n_layer": layers, "n_head": max(4, width // 64), "n_embd": width, **(model or {})},
        "train": train,
    }
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    return Path("recipe.yaml")


def _write_tokenizer(folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    ids = {f"w{word}": word for word in range(GPT2_VOCABULARY - 1)} | {"<end>": GPT2_VOCABULARY - 1}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def order_of(streams: Sequence[TokenStream], block_size: int) -> CursorOrder:
    """The order in which a run would read these streams, with weights of 1, 2, 3 and so on."""
    cutting = Cutting(block_size=block_size, whole_documents=False, windows="shuffled", seed=0)
    sources = {str(number): OneStream(stream) for number, stream in enumerate(streams)}
    order = CursorOrder(sources, Mixture(range(1, len(streams) + 1)).shares, cutting, UNREAD, first_step=1)
    order.prepare(10**12)
    return order


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate"))
    return f"{_processor()}, {Processes().cores} cores; {packages}"


def _processor() -> str:
    """A virtual machine's often has no model name, but its family tells Zen 3 and 4 (25) from Zen 5 (26)."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info.read_text() if info.exists() else "", re.M))
    return f"{fields['model name']} (family {fields['cpu family']})" if len(fields) == 2 else platform.machine()
