"""What `train.precision: auto` means on a CPU.

It goes by the processor and the model, and never by a timing, so the same command always trains the same run.
"""

from pathlib import Path

from pipeline.model.config import ModelConfig
from pipeline.recipe import Recipe
from pipeline.recipe.schema.model import TUNED_FAMILIES
from pipeline.runs.folder import RunFolder
from pipeline.runs.records import CpuPrecision
from pipeline.runtime.processor import has_fast_bf16

# In a narrower model, casting takes back much of what the matmuls save.
_LEAST_WIDTH_FOR_BF16 = 256


def cpu_precision(recipe: Recipe, config: ModelConfig, earlier: RunFolder | None = None) -> CpuPrecision:
    """A run that has begun keeps what it had. A branch takes its parent's, unless its recipe says otherwise.

    `earlier` is the run's own folder if it has begun, or else its parent's.
    """
    wanted = recipe.train.cpu_precision
    if earlier and (wanted == "auto" or earlier.path == Path(recipe.run_dir)):
        return earlier.cpu_precision
    if wanted != "auto":
        return wanted
    gains = config.family.model_type in TUNED_FAMILIES and config.shape.n_embd >= _LEAST_WIDTH_FOR_BF16
    return "bf16" if gains and has_fast_bf16() else "fp32"
