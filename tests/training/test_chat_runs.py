"""Training on conversations, beside plain text."""

import json
import math
import re
import shlex
import shutil
import statistics
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from pipeline.cli import app
from pipeline.terminal.console import note_once
from pipeline.training.replay import read_step
from tests.data.corpora import sentences
from tests.runs_for_tests import curve, metrics, run_command, train_here
from tests.tokenization.templates import turns

pytestmark = pytest.mark.usefixtures("project")

PAIRS = [(text[:6], text[6:]) for text in sentences(40, words=3)]
CHAT = "data.chat_template=chatml", "data.block_size=128", "train.batch_tokens=512", "eval.samples=0"
MIXTURE = "data.sources=[corpus.txt, {files: chats.jsonl, format: chat, weight: 0.5}]"


def write_chats(name: str, pairs) -> None:
    Path(name).write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in pairs))


def answer_losses(pairs, folder="run/model"):
    """From stock transformers, with each conversation alone."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for question, answer in pairs:
        ids = torch.tensor(tokenizer.apply_chat_template(turns(question, answer))["input_ids"][:-1])  # less its newline
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[-len(answer.encode()) - 1 :].tolist()
    return losses


@pytest.mark.parametrize("sources", [MIXTURE, "data.sources=corpus.txt"])
def test_validation_is_the_loss_of_the_answers_with_each_conversation_alone(sources):
    write_chats("chats.jsonl", PAIRS[:30])
    write_chats("held.jsonl", PAIRS[30:])
    validation = "data.validation=[{files: held.jsonl, format: chat}]"
    train_here(*CHAT, sources, validation, "train.steps=2", "train.micro_batch_size=3", "model.initializer_range=0.3")
    losses, answer_bytes = answer_losses(PAIRS[30:]), sum(len(answer.encode()) for _, answer in PAIRS[30:])
    assert metrics()[-1]["val_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert metrics()[-1]["val_bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / answer_bytes, abs=1e-4)


STATE = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
RECURRENT = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{f"linear_{key}": 4 for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": STATE | {"attn_layer_indices": [1]},
    "falcon_h1": STATE | {"mamba_d_ssm": 64},
    "granitemoehybrid": STATE | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
}


@pytest.mark.parametrize("family", RECURRENT)
def test_a_model_that_cannot_keep_conversations_apart_gets_one_to_a_block(family):
    """It learns nothing, so that the export has the weights that gave the first step's loss."""
    write_chats("chats.jsonl", PAIRS[:4])
    write_chats("held.jsonl", PAIRS[30:34])
    model = {"architecture": family, "config": RECURRENT[family], "n_kv_head": 2, "initializer_range": 0.3}
    data = {
        "sources": {"files": "chats.jsonl", "format": "chat"},
        "validation": {"files": "held.jsonl", "format": "chat"},
    }
    train_here(*CHAT, f"model={json.dumps(model)}", f"data={json.dumps(data)}", "train.steps=1", "optimizer.lr=1e-12")
    for key, pairs in (("loss", PAIRS[:4]), ("val_loss", PAIRS[30:34])):
        assert metrics()[-1][key] == pytest.approx(statistics.mean(answer_losses(pairs)), abs=1e-4)


def test_prepare_packs_as_the_model_needs_and_a_branch_and_a_resume_keep_to_that():
    write_chats("chats.jsonl", PAIRS)
    common = *CHAT, MIXTURE, "model={architecture: lfm2, n_kv_head: 2, config: {layer_types: [conv, full_attention]}}"
    note_once.cache_clear()
    shown = CliRunner().invoke(app, ["prepare", "recipe.yaml", *common, "--show", "1"])
    assert shown.stdout.count("⟦") == 1 and "one conversation" in shown.stderr
    train_here(*common, "train.steps=4", "run_dir=unbroken")
    train_here(*common, "train.steps=4", "train.stop_at_step=2")
    shutil.rmtree("cache")
    train_here(*common, "train.steps=4")
    assert curve() == curve("unbroken")
    train_here(*common, "train={steps: 6, branch_from: run}", "run_dir=branch")
    assert {block["text"].count("<|im_start|>user") for block in read_step(Path("branch"), 6)} == {0, 1}


def test_a_stage_learns_the_whole_turns_that_fit_in_its_blocks_and_resumes_exactly():
    rows = [{"messages": turns(f"{n}?", "short", "and?", "long " * 8)} for n in range(10, 30)]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stages = "stages=[{name: short, steps: 2, block_size: 64}, {name: long, steps: 2, block_size: 128}]"
    common = *CHAT, "data={sources: {files: chats.jsonl, format: chat}, validation: 0}", stages
    train_here(*common, "run_dir=unbroken")
    train_here(*common, "train.stop_at_step=1")
    shutil.rmtree("cache")
    train_here(*common)
    assert curve() == curve("unbroken")
    short, long = ("".join(block["text"] for block in read_step(Path("run"), step)) for step in (1, 3))
    assert "short" in short and "and?" not in short and long.count("long " * 8) == long.count("short") > 0


def test_a_runs_samples_ask_a_held_out_question_through_the_template():
    write_chats("chats.jsonl", [(question, "Quite so.") for question, _ in PAIRS[:30]])
    write_chats("held.jsonl", [("Is it?", "Quite so.")])
    data = "data={sources: {files: chats.jsonl, format: chat}, validation: {files: held.jsonl, format: chat}}"
    settings = "eval={samples: 1, sample_tokens: 20, every_steps: 100}", "optimizer={lr: 2e-2, clip: 1}"
    done = CliRunner().invoke(app, ["train", "recipe.yaml", *CHAT, data, *settings, "train.steps=80"])
    assert "  | Is it?\n  | Quite so.\n" in done.stdout and "generate run --chat" in done.stdout


def test_plain_text_is_scored_alike_beside_conversations():
    write_chats("chats.jsonl", PAIRS)
    common = *CHAT, "data.sources.0.split_on=line", "train.steps=2", "model.initializer_range=0.3"
    train_here(*common, "run_dir=alone")
    train_here(*common, "eval.sets=[{files: chats.jsonl, format: chat}]")
    assert curve() == pytest.approx(curve("alone"), abs=1e-4)


@pytest.mark.parametrize("blocks", ["data.packing=documents", "data.windows=random"])
def test_a_mixture_of_text_and_conversations_resumes_exactly(blocks):
    write_chats("chats.jsonl", PAIRS)
    common = *CHAT, MIXTURE, blocks, "train.steps=6"
    train_here(*common, "run_dir=unbroken")
    train_here(*common, "train.stop_at_step=3")
    for name in ("chats.jsonl", "corpus.txt"):
        Path(name).unlink()
    train_here(*common)
    assert curve() == curve("unbroken")


@pytest.mark.slow
def test_the_guide_leads_from_text_to_a_model_that_answers_thinks_and_calls_a_tool(capsys):
    """Cut down to a little text, three functions, one sum and a smaller model."""
    page = (Path(__file__).parents[2] / "docs/guides/chat.md").read_text()
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    (making, asking), [recipe] = ([text for kind, text in blocks if kind == wanted] for wanted in ("python", "yaml"))
    fewer = making.replace("name.isalpha()", "name in ('abs', 'len', 'id')")
    fewer = fewer.replace("a in range(10) for b in range(10)", "a, b in [(3, 8)]")
    Path("make_chats.py").write_text(fewer)
    Path("chat.yaml").write_text(recipe.replace("python://stdlib", "{files: corpus.txt, name: stdlib}"))
    smaller = [
        "data={tokenizer: {train: 400}, validation: 0}",
        "model={n_layer: 1, n_embd: 64}",
        "train.batch_tokens=768",
        "stages.text.steps=10",
        "stages.chat.steps=150",
        "small_corpus=null",
        "trackers=[]",
    ]
    printed = []
    for program, *arguments in (shlex.split(text) for kind, text in blocks if kind == "sh"):
        if program == "python":
            run_command([sys.executable, *arguments])
            continue
        result = CliRunner().invoke(app, arguments + (smaller if "chat.yaml" in arguments else []))
        assert result.exit_code == 0, result.exception
        printed.append(result.stdout)
    shown = [text for kind, text in blocks if kind == "text"]
    assert printed[-2:] == shown[-2:] and shown[-2].strip() == len.__doc__
    exec(asking, {})
    assert capsys.readouterr().out == "It is 11.\n"
