"""The loader alone: the order, reading from the store (in the page cache) and collating, for each benchmark's batch.
Then `fim`, on Python's standard library as whole files and as paragraphs.
Then a store of 1,000 shards on a slow file system, simulated by a sleep of 10 ms in each `open` and each read.

python benchmarks/loader.py
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from harness import GPT2_VOCABULARY, describe_machine, order_of, scratch, write_recipe

from pipeline import load_recipe
from pipeline.data.corpus import prepare
from pipeline.data.fim import FillInTheMiddle
from pipeline.data.loader import Loader
from pipeline.recipe.schema import DataSettings
from pipeline.runtime.processes import Processes
from pipeline.store.shards import ShardWriter, write_manifest
from pipeline.store.stream import TokenStream

BATCHES = [(512, 1024, 1), (512, 1024, 3), (8, 256, 1), (1, 1024, 1), (12, 64, 1)]  # blocks, block size, sources
FIM_BATCHES, FIM_TOKENS = [(512, 1024), (8, 256)], 2**22
SHARDS, LATENCY_SECONDS = 1000, 0.01
H100_TOKENS_PER_SECOND = 468_000  # llm.c's published speed on GPT-2 124M


def delayed(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: time.sleep(LATENCY_SECONDS) or call(*arguments)


def slow_store() -> None:
    folder, dtype = Path("slow"), np.dtype("<u2")
    folder.mkdir()
    for number in range(SHARDS):
        with ShardWriter(folder / f"{number:06}.npy", dtype) as shard:
            shard.write(np.full(2**15, number))
    write_manifest(folder, dtype, SHARDS, 0)
    order = order_of([TokenStream(folder)], 1024)
    print("\n| Blocks a step in each process | Tokens/s | To what an H100 takes |\n|---|---|---|")
    with (
        patch("os.open", delayed(os.open)),
        patch("os.pread", delayed(os.pread)),
        patch("os.preadv", delayed(os.preadv)),
    ):
        for blocks in (512, 64):  # gpt2-small on one GPU, beginning with no shard open, and on eight
            loader, began = (
                Loader(1024, 64, Processes(), torch.device("cpu"), mask_documents=False),
                time.perf_counter(),
            )
            for _ in loader.steps(order, range(1024 * blocks, 1024 * blocks + 1024, blocks)):
                pass
            speed = 1024 * 1024 / (time.perf_counter() - began)
            print(f"| {blocks} | {speed / 1e6:.2f}M | {speed / H100_TOKENS_PER_SECOND:.2f}x |")


def fill_in_the_middle() -> None:
    print("\n| Documents | Their mean tokens | Batch | Tokens/s with `fim` of 0 | 0.5 | 1 |\n|---|---|---|---|---|---|")
    code = sorted(map(str, Path(os.__file__).parent.glob("*.py")))
    for unit in ("file", "paragraph"):
        source = {"files": code, "split_on": unit, "fim": 1}
        corpus = prepare(DataSettings(sources=[source], tokenizer={"train": 8192}, validation=0))
        stream = corpus.sources[0].train
        for blocks, block_size in FIM_BATCHES:
            order, speeds = order_of([stream], block_size), []
            loader = Loader(block_size, min(blocks, 64), Processes(), torch.device("cpu"))
            positions = range(0, FIM_TOKENS // block_size, blocks)
            for share in (0, 0.5, 1):
                fim, began = FillInTheMiddle(corpus.tokenizer, [share], block_size, seed=0), time.perf_counter()
                for _ in loader.steps(order, positions, fim):
                    pass
                speeds.append(f"{FIM_TOKENS / (time.perf_counter() - began) / 1e6:.1f}M")
            print(f"| {unit}s | {len(stream) // stream.documents:,} | {blocks} x {block_size} | {' | '.join(speeds)} |")


def main() -> None:
    print(f"{describe_machine()}\n\n| Batch | Sources | Tokens/s | A step |\n|---|---|---|---|")
    with scratch():
        stream = prepare(load_recipe(write_recipe(1, 64, GPT2_VOCABULARY, 1024)).data).sources[0].train
        for blocks, block_size, sources in BATCHES:
            order, steps = order_of([stream] * sources, block_size), max(200, 20_000 // blocks // 4)
            loader = Loader(block_size, min(blocks, 64), Processes(), torch.device("cpu"), mask_documents=False)
            began = time.perf_counter()
            for _ in loader.steps(order, range(0, steps * blocks, blocks)):
                pass
            seconds = (time.perf_counter() - began) / steps
            speed = f"{blocks * block_size / seconds / 1e6:.1f}M"
            print(f"| {blocks} x {block_size} | {sources} | {speed} | {1000 * seconds:.2f} ms |")
        fill_in_the_middle()
        slow_store()


if __name__ == "__main__":
    main()
