"""Tries every causal `model_type` that transformers has, at a small size and with no keys but the shared ones.

    python benchmarks/families.py [TYPE ...]

Each is built as `train` would build it, and its loss and gradients are compared with stock transformers'. It is
"refused" if `train` would say so before preparing any data. Many of those work once `model.config` has their own keys.
"""

import sys
import warnings
from collections import Counter

import torch

from pipeline import UserError
from pipeline.model.comparison import compare_with_stock, describe_paths
from pipeline.model.config import build_config
from pipeline.model.families import STOCK_TYPES, find_family
from pipeline.model.forward import ForwardSettings
from pipeline.model.probe import probe, quietly
from pipeline.recipe import ModelSettings

BLOCK_SIZE, VOCABULARY = 32, 300
MOST_PARAMETERS = 100_000_000  # beyond it, some part has kept the width of a published model


def attempt(name: str) -> tuple[str, str]:
    """The verdict, and what to say of it."""
    try:
        narrow = {"n_inner": 32} if find_family(name).field("n_inner") else {}
        settings = ModelSettings(architecture=name, n_layer=4, n_head=4, n_embd=64, **narrow)
        config = build_config(settings, BLOCK_SIZE, VOCABULARY, 0)
        if config.shape.parameters > MOST_PARAMETERS:
            return "not tried", f"it has {config.shape.parameters:,} parameters"
        isolates = probe(config).isolates_documents
    except UserError as error:
        return "refused", str(error)[:200]
    path = ForwardSettings(mask_documents=isolates)
    try:
        comparison = compare_with_stock(config, path, 2, BLOCK_SIZE, torch.device("cpu"))
    except Exception as error:
        return "FAILS", repr(error)[:200]
    if not comparison.agrees:
        return "FAILS", str(comparison)
    return "trains", describe_paths(config, path) + (", mask_documents" if isolates else "")


def main() -> None:
    warnings.simplefilter("ignore")
    verdicts: Counter[str] = Counter()
    for name in sys.argv[1:] or STOCK_TYPES:
        with quietly():
            verdict, detail = attempt(name)
        verdicts[verdict] += 1
        print(f"{name:28} {verdict:10} {detail}", flush=True)
    print(f"\nOf {verdicts.total()}: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    sys.exit(bool(verdicts["FAILS"]))


if __name__ == "__main__":
    main()
