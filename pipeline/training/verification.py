"""`train.verify`: falls back to plainer ways of computing until one agrees with stock transformers."""

from dataclasses import replace

from pipeline.errors import RunFailed, describe_error
from pipeline.model.comparison import describe, fallbacks
from pipeline.parallel import EngineSpec
from pipeline.recipe import Recipe
from pipeline.recipe.schema.model import TUNED_FAMILIES
from pipeline.runs.records import RejectedPath, Verification
from pipeline.runtime.devices import from_every_process, release_memory
from pipeline.terminal.console import say
from pipeline.training.micro_batch import largest_micro_batch, with_micro_batch


def is_tested(recipe: Recipe, spec: EngineSpec) -> bool:
    """Whether our own tests compare this path with stock transformers. They know nothing of another's config."""
    model = recipe.model
    plain = model.architecture in TUNED_FAMILIES and not (model.config or model.config_from or model.init_from)
    return plain and spec.device.type == "cpu"


def verified(recipe: Recipe, wanted: EngineSpec) -> tuple[EngineSpec, Verification]:
    """The fastest way to compute that agrees with stock transformers in every process."""
    rejected: list[RejectedPath] = []
    ways = fallbacks(wanted.forward)
    for settings in ways:
        spec, comparison, problem, largest = replace(wanted, forward=settings), None, None, 1
        try:
            largest = largest_micro_batch(recipe, spec)
        except RuntimeError as error:
            problem = describe_error(error)
        if not largest and settings is not ways[-1]:  # a broken cuDNN says what a full memory does
            problem, largest = "not even one block could be computed", 1
        spec = with_micro_batch(recipe, spec, largest)
        all_can_compute = not any(from_every_process(problem is not None))  # a split model needs them all
        try:
            if all_can_compute:
                comparison = spec.compare_with_stock(spec.micro_batch_size, spec.block_size)
                problem = None if comparison.agrees else str(comparison)
        except RunFailed:
            raise
        except Exception as error:  # a compiler or a kernel may raise anything
            problem = describe_error(error)
        release_memory()
        failed = [rank for rank, count in enumerate(from_every_process(problem is not None)) if count]
        if comparison and not failed:
            say(f"Verified{' on a slower path' if rejected else ''} ({describe(settings)}): {comparison}.")
            return spec, Verification(
                path=describe(settings),
                fell_back=bool(rejected),
                rejected=rejected,
                loss_error=comparison.loss_error,
                gradient_error=comparison.gradient_error,
            )
        rejected.append({"path": describe(settings), "problem": problem or f"it failed in process {failed[0]}"})
        say(f"warning: train.verify is falling back from {describe(settings)}: {rejected[-1]['problem']}.")
    raise RunFailed(
        f"No way to compute this model here agrees with stock transformers. With the plainest, "
        f"{rejected[-1]['problem']}. `pipeline check` says more, and train.precision=fp32 may help."
    )
