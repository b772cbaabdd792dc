"""A model's family: its transformers config class, and that class's names for the recipe's shared keys."""

import dataclasses
import inspect
import re
import sys
from functools import cache
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline.errors import UserError
from pipeline.recipe.plugins import import_named
from pipeline.recipe.schema.model import CONFIG_KEYS
from pipeline.recipe.validation_errors import near_miss

STOCK_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
EXPERT_WIDTHS = ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts", "moe_k")
# What configs call each shared key, where they don't call it by its own name. The first that a config has is used.
_SPELLINGS = {
    "n_layer": ("decoder_layers", "num_hidden_layers", "num_layers"),
    "n_head": ("decoder_attention_heads", "num_attention_heads"),
    "n_kv_head": ("num_key_value_heads", "num_kv_heads"),
    "n_embd": ("hidden_size",),
    "n_inner": ("intermediate_size", "decoder_ffn_dim", "ffn_dim", "ffn_hidden_size", "dff", "moe_intermediate_size"),
    "n_positions": ("max_position_embeddings", "max_seq_len", "max_target_positions"),
    "rope_theta": ("rope_parameters",),
    "activation_function": ("hidden_activation", "hidden_act", "activation"),
    "resid_pdrop": ("residual_dropout", "resid_dropout", "hidden_dropout", "hidden_dropout_prob", "dropout"),
    "embd_pdrop": ("embedding_dropout", "embed_dropout"),
    "attn_pdrop": ("attention_dropout", "attention_probs_dropout_prob"),
    "layer_norm_epsilon": ("rms_norm_eps", "layer_norm_eps", "norm_eps", "norm_epsilon"),
    "initializer_range": ("init_std",),
}


@dataclasses.dataclass(frozen=True)
class Family:
    config_class: Any

    @property
    def model_type(self) -> str:
        return str(self.config_class.model_type)

    @property
    def model_class(self) -> Any:
        return MODEL_FOR_CAUSAL_LM_MAPPING[self.config_class]

    @property
    def defaults(self) -> dict[str, Any]:
        """By field, as the class declares them. A value that it derives from others is None."""
        return _defaults(self.config_class)

    @property
    def undeclared_fields(self) -> frozenset[str]:
        """Those that its model reads if they are there, though the config class lacks them: Qwen3-MoE's `head_dim`."""
        return _optional_reads(self.model_class).difference(self.defaults, self.config_class.attribute_map)

    def canonical(self, field: str) -> str:
        return str(self.config_class.attribute_map.get(field, field))

    def needs_as_float(self, field: str, value: Any) -> bool:
        """transformers 5 refuses a 0 or a 1 for a field that takes only floats."""
        kind = self._annotation(field)
        return type(value) is int and "float" in kind and "int" not in kind

    def takes_list(self, field: str) -> bool:
        kind = self._annotation(field)
        return not kind or "list" in kind

    def _annotation(self, field: str) -> str:
        return next((str(each.type) for each in dataclasses.fields(self.config_class) if each.name == field), "")

    def field(self, key: str) -> str | None:
        """The config's field for a shared key of the recipe, if it has one."""
        fields = map(self.canonical, (*_SPELLINGS.get(key, ()), key))
        declared = next((field for field in fields if field in self.defaults), None)
        return declared or (key if key in self.undeclared_fields else None)

    def shared_key(self, field: str) -> str | None:
        """The reverse of `field`."""
        return next((key for key in CONFIG_KEYS if self.field(key) == self.canonical(field)), None)


@cache
def _defaults(config_class: Any) -> dict[str, Any]:
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    named = inspect.signature(config_class.__init__).parameters.values()  # a user's class may be no dataclass
    declared |= {
        each.name: each.default for each in named if each.default is not each.empty and each.name not in declared
    }
    return {name: None if value is dataclasses.MISSING else value for name, value in declared.items()}


@cache
def _optional_reads(model_class: Any) -> frozenset[str]:
    """The names in each `getattr(config, "name", default)` of the model's source file.

    Rotary embeddings are left out. All of them look for `head_dim`, also in a family whose attention doesn't.
    """
    try:
        source = inspect.getsource(sys.modules[model_class.__module__])
    except (OSError, TypeError):  # a user's class that was defined in a notebook
        return frozenset()
    definitions = re.split(r"^(?=class |def )", source, flags=re.MULTILINE)
    code = "".join(each for each in definitions if not re.match(r"class \w*Rotary", each))
    return frozenset(re.findall(r"""(?:get|has)attr\(\s*(?:self\.)?config,\s*["']([a-z]\w*)""", code))


def find_family(name: str) -> Family:
    """`name` is a `model_type`, or a user's config or model class as `module:name`."""
    if ":" in name:
        return _register(name)
    if name not in CONFIG_MAPPING or CONFIG_MAPPING[name] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        meant = near_miss(name, STOCK_TYPES)
        hint = f"Did you mean {meant}?" if meant else "Name one such as gpt2, llama or olmoe, or your own module:name."
        raise UserError(f"model.architecture: {name} is not a causal language model of transformers. {hint}")
    config_class = CONFIG_MAPPING[name]
    text = config_class.sub_configs.get("text_config")  # Gemma 3 and others are named with their vision towers
    return Family(text if getattr(text, "model_type", None) in STOCK_TYPES else config_class)


def _register(reference: str) -> Family:
    """With transformers' Auto classes, through which everything here builds and loads models."""
    named: Any = import_named(reference, "model.architecture")
    if not isinstance(named, type) or not issubclass(named, PreTrainedConfig | PreTrainedModel):
        raise UserError(
            f"model.architecture: {reference} is not a transformers config or model class. For a family that "
            "transformers has, give its model_type, and its other settings as model.config."
        )
    config_class: Any = getattr(named, "config_class", named)
    beside = [each for each in vars(sys.modules[named.__module__]).values() if isinstance(each, type)]
    models: list[Any] = [
        each for each in (named, *beside) if issubclass(each, PreTrainedModel) and hasattr(each, "generate")
    ]
    model_class = next((each for each in models if each.config_class is config_class), None)
    if config_class.model_type in STOCK_TYPES or not config_class.model_type:
        raise UserError(
            f"model.architecture: {reference} needs a config class with a model_type of its own. As "
            f"{config_class.model_type!r}, its export would load as another model."
        )
    if model_class:
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
    elif config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"model.architecture: {named.__module__} has no causal language model whose config_class is "
            f"{config_class.__name__}. Add one: a PreTrainedModel with GenerationMixin."
        )
    return Family(config_class)
