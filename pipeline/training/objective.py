"""What a step minimises: named losses, each a sum and a count over all of the step's micro-batches and processes."""

from collections.abc import Sequence

import torch

from pipeline.data.loader import Batch
from pipeline.data.marks import IGNORED
from pipeline.model.forward import TrainingModel
from pipeline.parallel import Engine
from pipeline.training.callbacks import Callbacks


class Objective:
    """Of one step. The counts are taken first, so each micro-batch's gradient is already its share of the mean's."""

    def __init__(self, engine: Engine, callbacks: Callbacks, batches: Sequence[Batch], sources: int) -> None:
        self._engine, self._callbacks, self._sources = engine, callbacks, sources
        labelled = torch.cat([(batch.labels != IGNORED).sum(dim=1) for batch in batches])
        self._tokens, blocks = engine.sum(engine.once(torch.stack([labelled.sum(), labelled.count_nonzero()])))
        tokens, blocks = self._tokens.clamp(min=1), blocks.clamp(min=1)
        self._counts = {"loss": tokens, "z_loss": tokens, "router_loss": blocks, "extra_loss": blocks}
        self._weights = {"loss": 1.0, "router_loss": engine.spec.config.router_loss_weight, "extra_loss": 1.0}
        # Engines average gradients over the processes that read different blocks.
        self._processes = engine.mesh.data.count
        self._usual_tokens = sum(batch.labels.numel() for batch in batches)
        self._totals: dict[str, torch.Tensor] = {}

    def loss(self, model: TrainingModel, batch: Batch, loss_scale: float) -> torch.Tensor:
        """What to call `backward` on."""
        prediction = model.predict(batch, loss_scale / self._usual_tokens)
        labelled = (batch.labels != IGNORED).sum(dim=1)
        sums, tallies = {"loss": prediction.loss}, {}
        if model.settings.z_weight:
            tallies["z_loss"] = prediction.z_loss
        if routing := prediction.routing:
            real = labelled > 0  # the other rows are padding
            sums["router_loss"] = (routing.losses() * real).sum()
            tallies["expert_tokens"] = (routing.loads() * real[:, None]).sum(dim=1)
        if (extra := self._callbacks.extra_loss(batch, prediction.hidden_states)) is not None:
            sums["extra_loss"] = extra
        if self._sources > 1:
            by_block = torch.stack([prediction.block_losses, labelled.float()], dim=1)
            tallies["by_source"] = by_block.new_zeros(self._sources, 2).index_add_(0, batch.sources, by_block)
        for name, value in (sums | tallies).items():
            self._totals[name] = self._totals.get(name, 0) + value.detach()
        scale = self._processes * loss_scale
        terms = [value * (self._weights[name] * scale / self._counts[name]) for name, value in sums.items()]
        return sum(terms[1:], terms[0])

    def results(self, **flags: bool) -> dict[str, torch.Tensor]:
        """Each loss's mean, and how many processes raise each of `flags`, from one all-reduce."""
        totals = {name: self._engine.once(total) for name, total in self._totals.items()}
        totals |= {name: self._totals["loss"].new_full((), raised) for name, raised in flags.items()}
        flat = self._engine.sum(torch.cat([total.flatten() for total in totals.values()]))
        parts = flat.split([total.numel() for total in totals.values()])
        results = {name: part.view_as(total) for (name, total), part in zip(totals.items(), parts, strict=True)}
        for name in results.keys() & self._counts.keys():
            results[name] = results[name] / self._counts[name]
        if (loads := results.pop("expert_tokens", None)) is not None:
            results["expert_load"] = (loads.amax(dim=1) / loads.mean(dim=1)).max()
        return results | {"unlabelled_tokens": self._engine.spec.batch_tokens - self._tokens}
