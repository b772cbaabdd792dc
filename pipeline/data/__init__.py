"""What a step reads: each source's cursor, the mixture, the loader and the collator."""

from pipeline.data.blocks import BlockDataset
from pipeline.data.collator import ShiftCollator, TrainerCollator

__all__ = ["BlockDataset", "ShiftCollator", "TrainerCollator"]
