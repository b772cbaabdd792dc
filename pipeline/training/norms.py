"""Each layer's weight, gradient and update norms, from whatever pieces of them each process holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.model.anatomy import layers
from pipeline.parallel import Engine

EVERY_STEPS = 100
_KINDS = ("weight", "gradient", "update")


def _groups(engine: Engine) -> dict[str, str]:
    """By parameter name, the part of the model that it counts for."""
    config = engine.spec.config
    in_layers = {p: f"layer {index}" for index, layer in enumerate(layers(config.outline)) for p in layer.parameters()}
    embedded = set(config.outline.get_input_embeddings().parameters())
    return {
        name: in_layers.get(p) or ("embedding" if p in embedded or config.roles[name].kind == "positions" else "output")
        for name, p in config.outline.named_parameters()
    }


@contextmanager
def measuring(engine: Engine, loss_scale: float) -> Iterator[dict[str, dict[str, float]]]:
    """Around the optimizer's step, after which the result is filled in. The old weights wait in host memory."""
    groups, found = _groups(engine), dict[str, dict[str, float]]()
    names = list(dict.fromkeys(groups.values()))
    squares = torch.zeros(len(_KINDS), len(names), device=engine.spec.device)
    mine = [piece for piece in engine.pieces[engine.replicas.rank :: engine.replicas.count] if piece.start < piece.stop]
    mine = [piece for piece in mine if not piece.is_copy]

    def add(kind: str, parameter: str, values: torch.Tensor) -> None:
        squares[_KINDS.index(kind), names.index(groups[parameter])] += values.float().square().sum().to(squares.device)

    before = [piece.of(piece.owner).to("cpu", copy=True) for piece in mine]
    for piece in mine:
        if (gradient := engine.gradient(piece)) is not None:
            add("gradient", piece.parameter, gradient / loss_scale)
    yield found
    for piece, old in zip(mine, before, strict=True):
        add("weight", piece.parameter, weights := piece.of(piece.owner))
        add("update", piece.parameter, weights - old.to(weights.device))
    for kind, norms in zip(_KINDS, engine.sum(squares).sqrt().tolist(), strict=True):
        found[kind] = dict(zip(names, norms, strict=True))
