"""Any causal language model and its tokenizer, ready to evaluate or to train on."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import logging

from pipeline.errors import UserError
from pipeline.listing.hub_client import optional_model_file
from pipeline.model import attention, gelu
from pipeline.model.config import config_of_bare_weights
from pipeline.model.end_tokens import document_end_id, in_vocabulary
from pipeline.model.location import ModelLocation, locate, read_generation_config, reporting_failures
from pipeline.model.plain_weights import (
    ADAPTER_CONFIG,
    adapter_refusal,
    dequantise_on_loading,
    refuse_other_contents,
    weight_files,
)
from pipeline.model.rotary_by_length import scale_each_document
from pipeline.model.text_model import auto_class, fill_text_model, is_multimodal, text_config
from pipeline.model.unread import UnreadTensor, leaving_parameters_unread
from pipeline.model.weights import empty_model, fill, load_buffers
from pipeline.recipe import ModelSettings
from pipeline.runtime.devices import pick_device
from pipeline.tokenization.tokenizer import Tokenizer, load_tokenizer

# Masks and rotary frequencies, which transformers once saved and now computes.
_CONSTANTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    """In fp32 and in eval mode."""
    tokenizer: Tokenizer
    description: str
    location: ModelLocation | None = None


def load_model(name: str | Path, device: torch.device | None = None) -> LoadedModel:
    location = locate(name)
    model = read_model(location).to(device or pick_device())
    gelu.speed_up(model)
    attention.speed_up(model)
    tokenizer, generation = load_tokenizer(location.files), model.generation_config
    if generation.eos_token_id is not None and not in_vocabulary(generation.eos_token_id, tokenizer):
        generation.eos_token_id = document_end_id(tokenizer)
    return LoadedModel(model, tokenizer, location.description, location)


def read_model(location: ModelLocation, unread: bool = False, probe: bool = True) -> PreTrainedModel:
    """On the CPU, in fp32 and in eval mode. Of a multimodal model, its language model.

    With `unread`, its parameters are `UnreadTensor`s. `probe` runs a published model, to see that it is causal.
    """
    with reporting_failures(location.files):
        location.register_own_family()
    if location.checkpoint:
        reader, model = location.checkpoint.reader(), empty_model(AutoConfig.from_pretrained(location.config))

        def left_unread(name: str) -> torch.Tensor:
            return UnreadTensor(model.get_parameter(name), partial(reader.weights, name))

        fill(model, left_unread if unread else reader.weights).eval()
        load_buffers(model, reader.buffers())
        scale_each_document(model)
        model.generation_config = read_generation_config(location.files) or model.generation_config
    else:
        model = _read_published(location, published_config(location), unread, probe)
    model.config.update(location.unrecorded_context(model.config.to_dict()))
    return model


def open_pretrained(settings: ModelSettings, probe: bool) -> PreTrainedModel:
    """The model that `model.init_from` names, with its parameters left on the disk."""
    name = str(settings.init_from)
    if has_bare_weights(settings):
        location, config = ModelLocation(name, name), config_of_bare_weights(settings)
        return _read_published(location, config, unread=True, probe=probe, config_name=str(settings.config_from))
    return read_model(locate(name), unread=True, probe=probe)


def has_bare_weights(settings: ModelSettings) -> bool:
    """Whether `model.init_from` is a folder of weights whose config is `model.config_from`."""
    if not (settings.init_from and settings.config_from):
        return False
    folder = Path(settings.init_from)
    if folder.is_dir() and weight_files(folder) and not (folder / "config.json").exists():
        refuse_other_contents(folder)
        return True
    locate(folder, verify=False)  # which says if it is not a model at all
    raise UserError("model has both init_from and config_from, and init_from brings its own config. Keep one.")


def published_config(location: ModelLocation) -> Any:
    """The whole config, with any parts beside the language model."""
    if not Path(location.files).is_dir() and optional_model_file(location.files, ADAPTER_CONFIG):
        raise adapter_refusal(location.files)
    with reporting_failures(location.files):
        return AutoConfig.from_pretrained(location.config, trust_remote_code=False)


def _read_published(
    location: ModelLocation, config: Any, unread: bool, probe: bool, config_name: str | None = None
) -> PreTrainedModel:
    """`config_name` is where `config` came from, if not from the model's own config.json."""
    name, verbosity = location.description, logging.get_verbosity()
    dequantise_on_loading(config, name)
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its notices of missing and unused weights are errors here
    try:
        with reporting_failures(location.files), leaving_parameters_unread() if unread else nullcontext():
            model, report = auto_class(config).from_pretrained(
                location.files,
                config=config,
                generation_config=None if config_name is None else _generation_of_bare_weights(location, config),
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=False,
            )
    finally:
        logging.set_verbosity(verbosity)
    model.to(torch.float32)  # whatever was dequantised
    described = f"model.config_from {config_name}" if config_name else "its config.json"
    correction = "the recipe's `model`" if config_name else "that file"
    missing = sorted(report["missing_keys"])
    if is_multimodal(config):  # whose other parts may have been removed
        text_parts = (model.get_decoder(), model.get_output_embeddings())
        prefixes = tuple(f"{path}." for path, module in model.named_modules() if module in text_parts)
        missing = [key for key in missing if key.startswith(prefixes)]
    if missing:
        raise UserError(f"{name} is not a whole causal language model by {described}: it lacks {missing[0]}.")
    if misfits := sorted(report["mismatched_keys"]):
        raise UserError(f"{name} has a {misfits[0][0]} of another shape than {described} says. Correct {correction}.")
    if is_multimodal(config):
        model = fill_text_model(empty_model(text_config(config)), model, name)
    model.eval()
    if probe and _sees_later_tokens(model):
        raise UserError(
            f"{name} sees the tokens that it should predict, as BERT does, so its loss would mean nothing. "
            "Use a causal language model."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not _CONSTANTS.search(key)):
        raise UserError(
            f"{name} has {len(unused):,} weights that {described} doesn't use, such as {unused[0]}. Correct "
            f"{correction} or, if they may go, load the model with transformers and save it again."
        )
    scale_each_document(model)
    # Where the file has an output layer of its own, transformers keeps it, whatever the config says.
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _generation_of_bare_weights(location: ModelLocation, config: Any) -> GenerationConfig:
    """Or transformers would look for it in a config.json."""
    return read_generation_config(location.files) or GenerationConfig.from_model_config(config)


@torch.no_grad()
def _sees_later_tokens(model: PreTrainedModel) -> bool:
    first, second = model(input_ids=torch.tensor([[3, 4, 5], [3, 4, 6]])).logits[:, :2]
    # Not quite 0, since an expert's matmul rounds by how many tokens it is given.
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())
