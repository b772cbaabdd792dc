"""Any causal language model and its tokenizer, ready to evaluate."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from pipeline.devices import pick_device
from pipeline.errors import UserError
from pipeline.ingest.tokenizer import Tokenizer, load_tokenizer
from pipeline.model.location import ModelLocation, locate, reporting_failures
from pipeline.model.weights import fill, skeleton


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    """In fp32 and in eval mode."""
    tokenizer: Tokenizer
    start_id: int
    """What comes before a document: our start token, or another model's BOS if it has one."""
    description: str


def load_model(name: str | Path, device: torch.device | None = None) -> LoadedModel:
    location = locate(name)
    model = read_model(location).to(device or pick_device())
    tokenizer = load_tokenizer(location.files)
    return LoadedModel(model, tokenizer, tokenizer.start_id, location.description)


def read_model(location: ModelLocation) -> PreTrainedModel:
    """On the CPU, in fp32 and in eval mode."""
    if location.checkpoint:
        return fill(skeleton(AutoConfig.from_pretrained(location.files)), location.checkpoint.reader().weights).eval()
    logging.disable_progress_bar()
    with reporting_failures(location.files):
        model, report = AutoModelForCausalLM.from_pretrained(
            location.files, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{location.description} is not a whole causal language model: it lacks {missing[0]}.")
    return model.eval()
