"""What a token's id can't say: whether it begins a document, and whether it is predicted.

In most streams the start token begins every document and stands nowhere else, and all tokens are predicted. Any other
stream is marked: each token takes 32 bits, of which the highest two say those things.
"""

import numpy as np

DTYPE = np.dtype("<u4")
START = np.uint32(1 << 31)
UNLABELLED = np.uint32(1 << 30)
ID = np.uint32((1 << 30) - 1)
IGNORED = -100
"""The label of a token that is not predicted, as transformers writes it."""


def marked(ids: np.ndarray, start_id: int | None) -> np.ndarray:
    """For ids in which `start_id` begins each document, and nothing else."""
    tokens = ids.astype(DTYPE)
    if start_id is not None:
        tokens[ids == start_id] |= START
    return tokens


def is_start(tokens: np.ndarray) -> np.ndarray:
    return tokens >= START


def is_labelled(tokens: np.ndarray) -> np.ndarray:
    return tokens & UNLABELLED == 0


def length_before_padding(tokens: np.ndarray, start_id: int) -> int:
    """Padding consists of start tokens with no label. Only its first may have one, and is marked as a start."""
    is_padding = (tokens & ID == start_id) & (is_start(tokens) | ~is_labelled(tokens))
    return len(tokens) - int(np.cumprod(is_padding[::-1]).sum())


def labelled_bytes(tokens: np.ndarray, token_bytes: np.ndarray) -> np.ndarray:
    """The bytes of text that each token stands for, or 0 where it has no label."""
    return np.where(is_labelled(tokens), token_bytes[tokens & ID], 0)
