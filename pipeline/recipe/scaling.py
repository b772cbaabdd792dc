"""`optimizer.base_batch_tokens` and `base_tokens`: settings tuned on one run, for another batch and length."""

from pipeline.recipe.schema import OptimizerSettings

# A gradient's noise falls with the square root of the batch. The best rate falls with a run's length at about this
# power (Bjorck et al., 2024).
_BATCH_EXPONENT, _LENGTH_EXPONENT = 0.5, -0.3
_MOMENTUM_EXPONENT, _MOST_MOMENTUM = 1 / 3, 0.98
# The rules would give a trial of a few steps rates at which it diverges.
_LEAST_STEPS = 100


def scaled_to_run(settings: OptimizerSettings, batch_tokens: int, steps: float) -> OptimizerSettings:
    if not (settings.base_batch_tokens or settings.base_tokens):
        return settings
    base_batch = settings.base_batch_tokens or batch_tokens
    base_steps = (settings.base_tokens or batch_tokens * steps) / base_batch
    more_steps = max(steps, _LEAST_STEPS) / max(base_steps, _LEAST_STEPS)
    larger_batch = batch_tokens / base_batch
    faster = larger_batch**_BATCH_EXPONENT * (larger_batch * more_steps) ** _LENGTH_EXPONENT
    # Momentum averages over 1 / (1 - momentum) steps.
    momentum = 1 - (1 - settings.muon_momentum) / more_steps**_MOMENTUM_EXPONENT
    return settings.model_copy(
        update={
            "lr": settings.lr * faster,
            "muon_lr": settings.muon_lr * faster,
            "muon_momentum": min(max(0.0, momentum), max(settings.muon_momentum, _MOST_MOMENTUM)),
            # A weight then decays by as much over the whole run.
            "weight_decay": settings.weight_decay / (faster * more_steps),
            "muon_weight_decay": settings.muon_weight_decay / (faster * more_steps),
        }
    )
