"""What checkpoints in earlier formats lack.

| Format | Added |
|---|---|
| 2 | tensors split over several files, and `extra`: the rest of the optimizer's state, and the callbacks' |
| 3 | tensor-parallel placements, and each stage's shares and block sizes |
| 4 | buffers, the run's rollbacks, and the best step of its last stage |
| 5 | `layouts`, in place of a list of its tensors with each file |

Most new fields have defaults that mean what the older format did. These are the others.
"""

from collections.abc import Iterable, Mapping
from typing import Any


def adam_step_count(checkpoint_format: int, updates: int) -> int | None:
    """Format 1 kept one count for all parameters, in the run's state. Later ones keep each parameter's in `extra`."""
    return updates if checkpoint_format == 1 else None


def contents_by_file(manifest: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Before format 5, each entry of `shards` also said what its file holds. None for a manifest that has `layouts`."""
    return manifest["shards"] if manifest["format"] < 5 else None


def default_spans(digests: Iterable[str], identity: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Before stages, every source was shuffled and counted in the run's one block size."""
    return dict.fromkeys(digests, (identity["data.block_size"], identity["data.block_size"]))


def default_shares(identity: Mapping[str, Any]) -> list[str]:
    """Before stages, a run had one mixture, which its identity records."""
    return list(identity["data.weights"])
