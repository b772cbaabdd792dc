"""Any causal language model and its tokenizer, ready to evaluate or to train on."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from pipeline.errors import UserError
from pipeline.model.end_tokens import document_end_id, in_vocabulary
from pipeline.model.location import ModelLocation, locate, read_generation_config, reporting_failures
from pipeline.model.weights import empty_model, fill, load_buffers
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
    tokenizer, generation = load_tokenizer(location.files), model.generation_config
    if generation.eos_token_id is not None and not in_vocabulary(generation.eos_token_id, tokenizer):
        generation.eos_token_id = document_end_id(tokenizer)
    return LoadedModel(model, tokenizer, location.description, location)


def read_model(location: ModelLocation) -> PreTrainedModel:
    """On the CPU, in fp32 and in eval mode."""
    with reporting_failures(location.files):
        location.register_own_family()
    if location.checkpoint:
        reader = location.checkpoint.reader()
        model = fill(empty_model(AutoConfig.from_pretrained(location.config)), reader.weights).eval()
        load_buffers(model, reader.buffers())
        model.generation_config = read_generation_config(location.files) or model.generation_config
    else:
        model = _read_published(location)
    model.config.update(location.unrecorded_context(model.config.to_dict()))
    return model


def _read_published(location: ModelLocation) -> PreTrainedModel:
    name, verbosity = location.description, logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its notices of missing and unused weights are errors here
    try:
        with reporting_failures(location.files):
            model, report = AutoModelForCausalLM.from_pretrained(
                location.files,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=False,
            )
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} is not a whole causal language model: it lacks {missing[0]}.")
    if misfits := sorted(report["mismatched_keys"]):
        raise UserError(f"{name} has a {misfits[0][0]} of another shape than its config.json says. Correct that file.")
    if _sees_later_tokens(model.eval()):
        raise UserError(
            f"{name} sees the tokens that it should predict, as BERT does, so its loss would mean nothing. "
            "Use a causal language model."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not _CONSTANTS.search(key)):
        raise UserError(
            f"{name} has {len(unused):,} weights that its config.json doesn't use, such as {unused[0]}. Correct that "
            "file or, if they may go, load the model with transformers and save it again."
        )
    # Where the file has an output layer of its own, transformers keeps it, whatever the config says.
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


@torch.no_grad()
def _sees_later_tokens(model: PreTrainedModel) -> bool:
    first, second = (model(input_ids=torch.tensor([[3, 4, last]])).logits[0, :2] for last in (5, 6))
    # Not quite 0, since an expert's matmul rounds by how many tokens it is given.
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())
