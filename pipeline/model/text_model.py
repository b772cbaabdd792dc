"""The language model inside a published one that also has a vision tower, an audio tower or a draft head."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)

from pipeline.errors import UserError
from pipeline.model.families import STOCK_TYPES

# These have no causal class of their own. They differ from a family that has one only in the positions of images.
_SAME_ON_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_SAME_ON_TEXT |= {"qwen3_vl_moe_text": "qwen3_moe"}
# The sizes of a head for multi-token prediction. transformers leaves its weights out of the model that it trains.
_DRAFT_LAYERS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


def is_multimodal(config: Any) -> bool:
    """Whether a transformers config has, among its parts, a language model that can stand by itself."""
    text = getattr(config, "text_config", None)
    return getattr(text, "model_type", None) in (*STOCK_TYPES, *_SAME_ON_TEXT) and not config.is_encoder_decoder


def text_config(config: Any) -> Any:
    """That language model's config. Any other config is returned as it is."""
    if not is_multimodal(config):
        return config
    text = deepcopy(config.text_config)
    if text.model_type in _SAME_ON_TEXT:
        values = text.to_dict()
        rope = {key: value for key, value in values["rope_parameters"].items() if "mrope" not in f"{key} {value}"}
        text = AutoConfig.for_model(**values | {"model_type": _SAME_ON_TEXT[text.model_type], "rope_parameters": rope})
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if getattr(text, key, None) is None:
            setattr(text, key, getattr(config, key, None))
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return text


def auto_class(config: Any) -> Any:
    """The one that reads this config's files."""
    if is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if is_multimodal(config) and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


@torch.no_grad()
def fill_text_model(empty: PreTrainedModel, whole: PreTrainedModel, name: str) -> PreTrainedModel:
    """Give an empty model of the `text_config` the tensors of `whole`, and see that both have the same logits."""
    decoder = whole.get_decoder()
    decoder = decoder.get_decoder() if hasattr(decoder, "lm_head") else decoder
    refusal = UserError(
        f"{name} is a {whole.config.model_type}, whose language model doesn't work by itself as a "
        f"{empty.config.model_type}. Use the text model that it was built on."
    )
    try:
        empty.get_decoder().load_state_dict(decoder.state_dict(), assign=True)
        empty.get_output_embeddings().load_state_dict(whole.get_output_embeddings().state_dict(), assign=True)
        if whole.get_output_embeddings().weight is whole.get_input_embeddings().weight:
            empty.get_output_embeddings().weight = empty.get_input_embeddings().weight
        ours, theirs = (model.eval()(input_ids=torch.arange(3, 11)[None]).logits for model in (empty, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise refusal from error
    empty.generation_config = whole.generation_config
    return empty


def parts_left_out(config: Any) -> list[str]:
    """In words, those that a published config has beside its language model."""
    towers = [key for key in config.sub_configs if key != "text_config"] if is_multimodal(config) else []
    parts = [f"{key.removesuffix('_config').replace('_', ' ')} model" for key in towers if getattr(config, key, None)]
    declares_head = any(getattr(config.get_text_config(), key, None) for key in _DRAFT_LAYERS)
    return [*parts, "draft head for multi-token prediction"] if declares_head else parts


def without_draft_head(values: Mapping[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """For a config.json. A server would look for the weights of a head that it declares."""
    has_head = any("mtp" in name for name, _ in model.named_parameters())
    return {key: 0 if key in _DRAFT_LAYERS and value and not has_head else value for key, value in values.items()}
