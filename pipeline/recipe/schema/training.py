"""The keys under `train`, `optimizer` and `checkpoint`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pipeline.recipe.values import (
    Count,
    CountOrZero,
    Decides,
    Location,
    NonNegative,
    Positive,
    Settings,
    Share,
    ShareBelowOne,
    as_list,
    name_or_import,
)

DEFAULT_STEPS = 1000

_OUR_OPTIMIZERS = ("adamw", "muon")


class TrainSettings(Settings):
    """The length of the run, its batch, and how it is computed."""

    decides = Decides.NOTHING

    steps: Annotated[Count | None, Decides.INDIRECTLY] = None
    """Optimizer steps. 1,000 if neither this nor `tokens` is given. An override of one replaces the other."""
    tokens: Annotated[Count | None, Decides.INDIRECTLY] = None
    """The length in tokens, such as `10B`, rounded up to whole steps."""
    batch_tokens: Annotated[Count, Decides.RUN] = 524288
    """Tokens per optimizer step, over all processes. A multiple of `data.block_size`."""
    z_loss: Annotated[NonNegative, Decides.RUN] = 0.0
    """Add this times the mean square of the logits' log-sum-exp to the loss."""
    micro_batch_size: Count | Literal["auto"] = "auto"
    """Blocks per forward pass in each process. It changes speed and memory, not the losses."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], Decides.RESULTS] = "auto"
    """`auto` is bf16 on GPUs that have it, fp16 on older ones, and fp32 elsewhere. `fp8` is bf16 with the layers'
    matmuls in 8 bits. Updates are always fp32."""
    compile: Annotated[bool | Literal["auto"], Decides.COMMUNICATION] = "auto"
    """Use `torch.compile`. `auto` does when the run is long enough to repay it, and on a CPU only if it is faster."""
    verify: Annotated[bool | Literal["auto"], Decides.COMMUNICATION] = "auto"
    """Compare with stock transformers at launch, and fall back. `auto`: unless this set-up is among the tested."""
    attention_kernel: Annotated[Literal["auto", "cudnn", "flash"], Decides.COMMUNICATION] = "auto"
    """On a GPU. `auto` is cuDNN's from the H100 on, without attention dropout. `flash` never uses cuDNN."""
    check_memory: bool = True
    """Refuse at once a run that `plan` knows can't fit. `false` tries anyway."""
    gradient_checkpointing: Annotated[bool, Decides.COMMUNICATION] = False
    """Recompute each layer's activations in the backward pass: less memory, about a third more work."""
    stop_at_step: Annotated[Count | None, Decides.COMMUNICATION] = None
    """Save and stop after this step. The schedule is unchanged."""
    max_minutes: Positive | None = None
    """Save and stop this long after the launch."""
    branch_from: Annotated[Location | None, Decides.INDIRECTLY] = None
    """Another run's checkpoint to carry on from, with a new learning rate, length, batch or mixture."""
    max_skipped_steps: Annotated[Count, Decides.RESULTS] = 10
    """Fail after this many steps in a row with a non-finite gradient."""
    on_spike: Annotated[Literal["warn", "skip", "rollback"], Decides.RESULTS] = "warn"
    """What to do about a loss or gradient norm far outside its recent range, besides logging it."""
    max_rollbacks: Annotated[Count, Decides.RESULTS] = 3
    """Fail when a jump in the loss needs more rollbacks than this within 1,000 steps."""
    stall_minutes: Positive = 30
    """Dump stacks and end the job when a step makes no progress for this long."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError("has both steps and tokens. Keep one")
        return self

    def total_steps(self, steps_before: int = 0, tokens_before: int = 0) -> int:
        """The run's last step. A branch counts the steps and tokens that it inherits."""
        if self.tokens is None:
            return self.steps or DEFAULT_STEPS
        return steps_before - (tokens_before - self.tokens) // self.batch_tokens


class OptimizerSettings(Settings):
    """The optimizer and its learning-rate schedule."""

    decides = Decides.RUN

    name: Annotated[str, name_or_import(*_OUR_OPTIMIZERS), Decides.MODEL] = "adamw"
    """`adamw`, `muon` (for the layers' matrices, with AdamW for the rest), or your own as `module:name`."""
    lr: Positive = 6e-4
    """AdamW's peak learning rate."""
    position_lr_fraction: Positive = 1.0
    """The learning rate of learned position embeddings, as a share of `lr`."""
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.95)
    """AdamW's decay rates for its two averages."""
    eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegative = 0.1
    """AdamW's decay on the parameters that `decay` names."""
    decay: Annotated[
        list[Literal["matrices", "embeddings", "norms", "biases"]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
        AfterValidator(lambda names: sorted(set(names), key=["matrices", "embeddings", "norms", "biases"].index)),
    ] = ["matrices", "embeddings"]
    """Any of `matrices`, `embeddings`, `norms` and `biases`."""
    muon_lr: Positive = 0.02
    """Muon's peak learning rate."""
    muon_momentum: ShareBelowOne = 0.95
    """Muon's Nesterov momentum."""
    muon_weight_decay: NonNegative = 0.0
    """Decay on the matrices that Muon trains."""
    base_width: Count | None = None
    """The `n_embd` for which the learning rates and `initializer_range` were tuned. They are scaled to the model's."""
    clip: NonNegative = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, `cosine` decays at once. `wsd` stays at the peak, then decays linearly."""
    warmup_steps: CountOrZero | None = None
    """Steps of linear warm-up. By default 2% of the run."""
    decay_fraction: Share = 0.2
    """The share of the run over which `wsd` decays."""
    min_lr_fraction: Share | None = None
    """The last step's learning rate as a share of the peak. By default 0.1 for `cosine` and 0 for `wsd`."""
    schedule_tokens: Count | None = None
    """The length that the schedule spans, after which it stays at its floor. By default the whole run."""
    branch_ramp_steps: CountOrZero = 0
    """In a branch, go from the parent's learning rate to this schedule's in a straight line over this many steps."""

    @property
    def is_ours(self) -> bool:
        """Whether we build the optimizer, and so set each parameter's learning rate. A user's own sets its own."""
        return self.name in _OUR_OPTIMIZERS


class CheckpointSettings(Settings):
    """When to save, and what to keep. A run also saves whenever it stops or finishes."""

    decides = Decides.COMMUNICATION

    every_steps: Count | None = 1000
    """Save at multiples of this step."""
    every_minutes: Annotated[Positive | None, Decides.NOTHING] = 30
    """Save when the last checkpoint is this old."""
    keep: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_every_steps: Count | None = None
    """Save at multiples of this step, and keep those for good."""
    keep_steps: list[CountOrZero] = []
    """Save at these steps, and keep them for good. 0 is the initial weights."""
    keep_best: bool = False
    """Also save and keep the step with the lowest `val_loss`, which `RUN:best` then names."""
    mirror: Annotated[Location | None, Decides.NOTHING] = None
    """An fsspec URL to copy the run to in the background. A run whose folder is empty resumes from there."""
