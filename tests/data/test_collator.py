from pathlib import Path

import pytest
import torch

from pipeline.data import BlockDataset, ShiftCollator, TrainerCollator

STREAM = [3, 8, 1, 4, 9, 2, 6, 5, 7, 0, 11, 13]


@pytest.mark.parametrize(
    ("offset", "inputs", "labels"), [(0, [3, 8, 1, 4], [8, 1, 4, 9]), (5, [2, 6, 5, 7], [6, 5, 7, 0])]
)
def test_labels_are_the_inputs_one_token_on(offset, inputs, labels):
    batch = ShiftCollator()([BlockDataset(STREAM, 4).window(offset)])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([inputs], [labels])
    assert batch["shift_labels"] is batch["labels"] and batch["labels"].is_contiguous()


def test_short_rows_are_padded_and_their_padding_has_no_label():
    batch = ShiftCollator()([{"input_ids": [10, 25, 31, 7]}, {"input_ids": torch.tensor([5, 0])}])
    assert batch["input_ids"].tolist() == [[10, 25, 31], [5, 0, 0]]
    assert batch["labels"].tolist() == [[25, 31, 7], [0, -100, -100]]


def test_blocks_feed_a_dataloader_and_share_one_token():
    [batch] = torch.utils.data.DataLoader(BlockDataset(STREAM, 4), batch_size=8, collate_fn=ShiftCollator())
    assert batch["input_ids"].flatten().tolist() == STREAM[:8]
    assert batch["labels"].flatten().tolist() == STREAM[1:9]


def test_a_window_past_the_end_is_refused():
    assert BlockDataset(STREAM, 4).window(7)["input_ids"].tolist() == STREAM[7:]
    with pytest.raises(IndexError):
        BlockDataset(STREAM, 4).window(8)


def own_loss(outputs, labels, num_items_in_batch):
    """As Trainer's users write one."""
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


@pytest.mark.slow
@pytest.mark.parametrize(("smoothing", "loss_function"), [(0.0, None), (0.2, None), (0.0, own_loss)])
def test_the_manuals_trainer_trains_and_validates_on_the_next_token(smoothing, loss_function):
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    shape = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 5, "vocab_size": 14}
    model = GPT2LMHeadModel(GPT2Config(initializer_range=1.0, **shape, **dropout))
    logits = model(torch.tensor(STREAM[:8]).view(2, 4)).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(STREAM[1:9]), label_smoothing=smoothing).item()
    in_two_passes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        "out", max_steps=1, use_cpu=True, save_strategy="no", label_smoothing_factor=smoothing, **in_two_passes
    )
    manual = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()
    names = {"stream": STREAM, "context": 5, "model": model, "arguments": arguments}
    exec(manual.partition("## Using our data with `Trainer`")[2].split("```")[1].removeprefix("python"), names)
    trainer = names["trainer"]
    trainer.compute_loss_func = loss_function
    assert trainer.evaluate(names["blocks"])["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_trainers_collator_keeps_labels_in_place_and_labels_no_padding():
    batch = TrainerCollator()([{"input_ids": [10, 25, 31, 0], "labels": [10, -100, 31, 0]}, {"input_ids": [5, 0]}])
    assert batch["input_ids"].tolist() == [[10, 25, 31, 0], [5, 0, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 31, 0], [-100, 0, -100, -100]]
