"""Tells an error that all processes can recover from, from one that leaves some of them inside a collective."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from pipeline.errors import RunFailed, describe_error

_SECONDS_FOR_THE_OTHERS = 120
_uses = count()


@contextmanager
def unless_others_are_left_waiting() -> Iterator[None]:
    """Around work with collectives. An error passes as it is if every process gets out too, and is fatal otherwise.

    They count themselves out in the launch's store, since the stuck ones would never join another collective.
    """
    store, key = _get_default_store(), f"clm_pipeline/got_out/{next(_uses)}"
    try:
        yield
    except Exception as error:
        deadline, out = time.monotonic() + _SECONDS_FOR_THE_OTHERS, store.add(key, 1)
        while out < dist.get_world_size():
            if time.monotonic() > deadline:
                problem = f"Process {dist.get_rank()} failed, and others are waiting for it: {describe_error(error)}."
                raise RunFailed(problem) from error
            time.sleep(0.1)
            out = store.add(key, 0)
        raise
    store.add(key, 1)
