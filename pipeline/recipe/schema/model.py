"""The keys under `model`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from pipeline.recipe.values import (
    Count,
    Decides,
    Location,
    Positive,
    Settings,
    ShareBelowOne,
)

TUNED_FAMILIES = ("gpt2", "llama", "qwen3")
"""The families that have this page's defaults, and whose fast paths are tested with every key."""
# Where another family, or a published config, has a value of its own.
_FAMILYS_OWN = ("activation_function", "layer_norm_epsilon", "initializer_range", "tie_word_embeddings")
_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
_MOST_LAYERS = 1000


def with_numbers(value: Any) -> Any:
    """A recipe's numbers are text until a key's type is known, and here none is."""
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if isinstance(value, str) and re.fullmatch(r"-?\d[\d_]*(\.\d*)?([eE][-+]?\d+)?", value):
        return int(value) if re.fullmatch(r"[-\d_]+", value) else float(value)
    return value


class ModelSettings(Settings):
    """The model. Shared keys have GPT-2's names, and `null` in one means the family's or the given config's value."""

    decides = Decides.MODEL

    architecture: Annotated[str, Field(pattern=r"^([\w-]+|\w+(\.\w+)*:\w+)$")] | None = "gpt2"
    """Any causal `model_type` of transformers, or your own config class as `module:name`."""
    config: Annotated[dict[str, JsonValue], BeforeValidator(with_numbers)] = {}
    """Any other key of that family's config."""
    config_from: Location | None = None
    """A Hub name, folder or `config.json` whose whole config to start from, with new weights."""
    n_layer: Annotated[Count, Field(le=_MOST_LAYERS)] | None = 12
    """Layers."""
    n_head: Count | None = 12
    """Attention heads. Must divide `n_embd`, unless `head_dim` is given."""
    n_kv_head: Count | None = None
    """Key and value heads, for grouped-query attention. By default `n_head`."""
    head_dim: Count | None = None
    """Width of each head. By default `n_embd` / `n_head`."""
    rope_theta: Positive | None = None
    """The base of the rotary positions. By default the family's."""
    n_embd: Count | None = 768
    """Width of the residual stream."""
    n_inner: Count | None = None
    """Width of the feed-forward layer, and of each expert. By default in the family's proportion to `n_embd`."""
    n_positions: Count | None = None
    """The longest context that the model can take. By default `data.block_size`."""
    vocab_size: Annotated[Count | None, Decides.INDIRECTLY] = None
    """By default the tokenizer's. It may be larger, as published models' are, but speed doesn't need that."""
    activation_function: str | None = "gelu_pytorch_tanh"
    """Any that transformers knows. By default `gelu_new` in one kernel for `gpt2`, else the family's."""
    resid_pdrop: Annotated[ShareBelowOne | None, Decides.RUN] = 0.0
    """Dropout on each residual branch."""
    embd_pdrop: Annotated[ShareBelowOne | None, Decides.RUN] = 0.0
    """Dropout on the embeddings."""
    attn_pdrop: Annotated[ShareBelowOne | None, Decides.RUN] = 0.0
    """Dropout on the attention weights."""
    layer_norm_epsilon: Positive | None = 1e-5
    """Added to the variance in layer norms and RMS norms."""
    initializer_range: Annotated[Positive | None, Decides.RUN] = 0.02
    """Standard deviation of the initial weights."""
    init: Annotated[Literal["normal", "local"], Decides.RUN] = "normal"
    """`local` starts with sinusoidal positions, and heads that attend to the last few tokens. Only for `gpt2`."""
    scale_attn_weights: bool | None = True
    """Divide attention scores by the square root of the head size. Only `gpt2` can do without."""
    scale_attn_by_inverse_layer_idx: bool | None = False
    """Also divide attention scores by the layer's number. Only for `gpt2`."""
    reorder_and_upcast_attn: Annotated[bool | None, Decides.RESULTS] = False
    """Kept in the exported config, for eager attention. Training uses SDPA, whose softmax is always fp32."""
    tie_word_embeddings: bool | None = True
    """Share one matrix between the input embedding and the output layer."""
    use_cache: Annotated[bool | None, Decides.RESULTS] = True
    """Kept in the exported config, for generation. Training never uses a cache."""
    init_from: Annotated[Location | None, Decides.RUN] = None
    """A run folder, model folder or Hub name whose weights and shape to start from."""
    grow: Annotated[bool, Decides.INDIRECTLY] = False
    """Let `init_from` have a smaller vocabulary than the tokenizer, or fewer positions than the recipe."""
    mask_documents: Annotated[bool, Decides.RUN] = False
    """Restart attention and positions at each document."""

    @model_validator(mode="before")
    @classmethod
    def _leave_open(cls, values: Any) -> Any:
        """A key that is left out is None, not our default, wherever a given config or another family has a value."""
        if not isinstance(values, dict):
            return values
        if values.get("init_from") or values.get("config_from"):
            kept = _DROPOUTS if values.get("init_from") else ()  # training on is without dropout, unless asked for
            return {key: None for key in ("architecture", *CONFIG_KEYS) if key not in kept} | values
        if (architecture := values.get("architecture", "gpt2")) not in TUNED_FAMILIES:
            return dict.fromkeys(_FAMILYS_OWN) | values
        return values if architecture == "gpt2" else {"activation_function": "silu"} | values

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.grow and self.init_from is None:
            raise ValueError("has grow, but no init_from to grow from")
        if self.init_from and self.config_from:
            raise ValueError("has both init_from and config_from, and init_from brings its own config. Keep one")
        if self.init_from or not self.n_head:
            return self
        if self.n_head % (self.n_kv_head or 1):
            raise ValueError(f"has n_head {self.n_head}, which is not divisible by n_kv_head {self.n_kv_head}")
        if not (self.head_dim or self.config or self.config_from) and (self.n_embd or 0) % self.n_head:
            raise ValueError(
                f"has n_embd {self.n_embd}, which is not divisible by n_head {self.n_head}. Change one of them"
            )
        return self

    @model_validator(mode="after")
    def _init_applies(self) -> Self:
        if self.init == "local" and not self.init_from:
            if self.architecture != "gpt2":
                raise ValueError(f"has init: local, which is for gpt2, not {self.architecture}. Set init to normal")
            if self.n_embd and self.n_head and self.n_embd < 8 * self.n_head:
                raise ValueError("has init: local, which needs heads that are at least 8 wide. Lower n_head")
        return self


# The keys that become fields of a transformers config, and of those the ones that decide what given weights compute.
# A new run may choose the others afresh for weights that it inherits.
_NOT_IN_CONFIG = ("architecture", "config", "config_from", "init", "init_from", "grow", "mask_documents")
CONFIG_KEYS = [key for key in ModelSettings.model_fields if key not in _NOT_IN_CONFIG]
SHAPE_KEYS = [key for key in CONFIG_KEYS if ModelSettings.mark(key) >= Decides.MODEL or key == "vocab_size"]
