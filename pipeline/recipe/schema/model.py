"""The keys under `model`."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from pipeline.recipe.values import (
    Count,
    Decides,
    Location,
    Positive,
    Settings,
    ShareBelowOne,
    name_or_import,
)


class ModelSettings(Settings):
    """The model's architecture and shape, and where its weights start. Shared keys have GPT-2's names."""

    decides = Decides.MODEL

    architecture: Annotated[str, name_or_import("gpt2", "llama", "qwen3")] = "gpt2"
    """`gpt2`, `llama`, `qwen3`, or your own as `module:name`. With `init_from`, that model's."""
    n_layer: Count = 12
    """Transformer blocks."""
    n_head: Count = 12
    """Attention heads. Must divide `n_embd`, unless `head_dim` is given."""
    n_kv_head: Count | None = None
    """Key and value heads, for grouped-query attention. By default `n_head`. Not for `gpt2`."""
    head_dim: Count | None = None
    """Width of each head. By default `n_embd` / `n_head`. Not for `gpt2`."""
    rope_theta: Positive | None = None
    """The base of the rotary positions. By default 10,000. Not for `gpt2`."""
    n_embd: Count = 768
    """Width of the residual stream."""
    n_inner: Count | None = None
    """Width of the feed-forward layer. By default 4 x `n_embd` for `gpt2`, else 8/3 x, rounded up to 32."""
    n_positions: Count | None = None
    """The longest context that the model can take. By default `data.block_size`."""
    vocab_size: Annotated[Count | None, Decides.INDIRECTLY] = None
    """By default the tokenizer's. If given, it must equal that: the loss pads the vocabulary by itself."""
    activation_function: str = "gelu_pytorch_tanh"
    """Any that transformers knows. The default is `gelu_new` in one kernel for `gpt2`, else `silu`."""
    resid_pdrop: Annotated[ShareBelowOne, Decides.RUN] = 0.0
    """Dropout on each residual branch. Only for `gpt2`."""
    embd_pdrop: Annotated[ShareBelowOne, Decides.RUN] = 0.0
    """Dropout on the embeddings. Only for `gpt2`."""
    attn_pdrop: Annotated[ShareBelowOne, Decides.RUN] = 0.0
    """Dropout on the attention weights."""
    layer_norm_epsilon: Positive = 1e-5
    """Added to the variance in layer norms and RMS norms."""
    initializer_range: Annotated[Positive, Decides.RUN] = 0.02
    """Standard deviation of the initial weights. Residual projections get this over sqrt(2 x `n_layer`)."""
    init: Annotated[Literal["normal", "local"], Decides.RUN] = "normal"
    """`local` starts with sinusoidal positions, and heads that attend to the last few tokens. Only for `gpt2`."""
    scale_attn_weights: bool = True
    """Divide attention scores by the square root of the head size. Only `gpt2` can do without."""
    scale_attn_by_inverse_layer_idx: bool = False
    """Also divide attention scores by the layer's number. Only for `gpt2`."""
    reorder_and_upcast_attn: Annotated[bool, Decides.RESULTS] = False
    """Kept in the exported config, for eager attention. Training uses SDPA, whose softmax is always fp32."""
    tie_word_embeddings: bool = True
    """Share one matrix between the input embedding and the output layer."""
    use_cache: Annotated[bool, Decides.RESULTS] = True
    """Kept in the exported config, for generation. Training never uses a cache."""
    init_from: Annotated[Location | None, Decides.RUN] = None
    """A run folder, model folder or Hub name whose weights and shape to start from."""
    grow: Annotated[bool, Decides.INDIRECTLY] = False
    """Let `init_from` have a smaller vocabulary than the tokenizer, or fewer positions than the recipe."""
    mask_documents: Annotated[bool, Decides.RUN] = False
    """Restart attention and positions at each document."""

    @model_validator(mode="before")
    @classmethod
    def _default_activation(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("architecture", "gpt2") != "gpt2" and not values.get("init_from"):
            return {"activation_function": "silu"} | values
        return values

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.grow and self.init_from is None:
            raise ValueError("has grow, but no init_from to grow from")
        if self.init_from is None and self.n_head % (self.n_kv_head or 1):
            raise ValueError(f"has n_head {self.n_head}, which is not divisible by n_kv_head {self.n_kv_head}")
        if self.init_from is None and self.head_dim is None and self.n_embd % self.n_head:
            raise ValueError(
                f"has n_embd {self.n_embd}, which is not divisible by n_head {self.n_head}. Change one of them"
            )
        return self

    @model_validator(mode="after")
    def _init_applies(self) -> Self:
        if self.init == "local" and not self.init_from:
            if self.architecture != "gpt2":
                raise ValueError(f"has init: local, which is for gpt2, not {self.architecture}. Set init to normal")
            if self.n_embd < 8 * self.n_head:
                raise ValueError("has init: local, which needs heads that are at least 8 wide. Lower n_head")
        return self


# The keys that become fields of a transformers config, and of those the ones that decide what given weights compute.
# A new run may choose the others afresh for weights that it inherits.
_NOT_IN_CONFIG = ("architecture", "init", "init_from", "grow", "mask_documents")
CONFIG_KEYS = [key for key in ModelSettings.model_fields if key not in _NOT_IN_CONFIG]
SHAPE_KEYS = [key for key in CONFIG_KEYS if ModelSettings.mark(key) >= Decides.MODEL or key == "vocab_size"]
