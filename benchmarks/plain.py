"""What a user would write with stock libraries in place of each of our commands, for `commands.py`.

Each function imports what it needs, as a script would. They run in the folder that `commands.py` has filled.
"""

import json
from pathlib import Path
from typing import Any

LARGEST_BATCH_TOKENS = 2048


def _texts(corpus: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(corpus).read_text().splitlines()]


def _load(model: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)


def _blocks(tokenizer: Any, corpus: str, block_size: int) -> Any:
    import torch

    ids = torch.tensor([token for ids in tokenizer(_texts(corpus)).input_ids for token in ids])
    return ids[: len(ids) // block_size * block_size].view(-1, block_size)


def tokenize(corpus: str, tokenizer: Any) -> None:
    """As `run_clm.py` does, by `datasets.map`."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer) if isinstance(tokenizer, str) else tokenizer
    rows = load_dataset("json", data_files=corpus, split="train", cache_dir="scratch/datasets")
    rows.map(lambda batch: {"ids": tokenizer(batch["text"]).input_ids}, batched=True, remove_columns="text")


def train_tokenizer(corpus: str, size: int) -> None:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_texts(corpus), size, show_progress=False)
    tokenize(corpus, PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer))


def train(model: str, block_size: int, blocks: int, steps: int, output: str, muon: bool = False) -> None:
    """`Trainer` on a new model of that one's shape, to a checkpoint and a model. It resumes if `output` has one."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    ids = _blocks(AutoTokenizer.from_pretrained(model), "small.jsonl", block_size)
    arguments = TrainingArguments(output, max_steps=steps, per_device_train_batch_size=blocks, report_to=[])
    optimizer = None
    if muon:  # torch's own, for the layers' matrices
        matrices = {p for name, p in fresh.named_parameters() if p.ndim == 2 and ".h." in name}
        optimizer = torch.optim.AdamW([p for p in fresh.parameters() if p not in matrices], fused=True)
        for_matrices = torch.optim.Muon(list(matrices))
        optimizer.register_step_post_hook(lambda *_: for_matrices.step())
    rows = [{"input_ids": block, "labels": block} for block in ids]
    trainer = Trainer(fresh, arguments, train_dataset=rows, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
    trainer.save_model()


def score(model: str, corpus: str, block_size: int) -> None:
    import torch

    loaded, tokenizer = _load(model)
    with torch.no_grad():
        for batch in _blocks(tokenizer, corpus, block_size).split(max(1, LARGEST_BATCH_TOKENS // block_size)):
            loaded(batch, labels=batch, use_cache=False).loss.item()


def generate(model: str, prompt: str, tokens: int) -> None:
    loaded, tokenizer = _load(model)
    loaded.generate(**tokenizer(prompt, return_tensors="pt"), min_new_tokens=tokens, max_new_tokens=tokens)


def export(model: str) -> None:
    for part in _load(model):
        part.save_pretrained("scratch/exported")
