"""From conversations to a model that answers, in transformers and in `generate --chat`."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from pipeline import UserError, generate
from pipeline.cli import app
from pipeline.evaluation.chats import answer_in
from pipeline.tokenization.tokenizer import load_tokenizer, train_tokenizer
from pipeline.training.export import export_checkpoint
from tests.runs_for_tests import prose, train_here, write_project
from tests.tokenization.templates import with_template

TURNS = ["hi", "hello", "hi", "again?"]  # the second answer needs the first turn
MESSAGES = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(TURNS)]


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    """A base model, continued with a template whose tokens it lacks."""
    write_project(folder := tmp_path_factory.mktemp("chat"))
    (folder / "chats.jsonl").write_text((json.dumps({"messages": MESSAGES}) + "\n") * 50)
    both = "data.block_size=64", "data.validation=0", "data.cache_dir=cache"
    chat = "data.sources=[{files: chats.jsonl, format: chat}]", "data.chat_template=chatml", "model.init_from=base"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_here(*both, "run_dir=base", "train.steps=2")
        train_here(*both, *chat, "train.steps=80", "optimizer={lr: 1e-2, clip: 1}")
    return folder / "run"


def test_transformers_pipeline_chats_with_the_export_and_stops(chat_run):
    chat = transformers.pipeline("text-generation", str(chat_run / "model"))
    for turns in (1, 3):
        assert chat(MESSAGES[:turns], do_sample=False, max_new_tokens=20)[0]["generated_text"] == MESSAGES[: turns + 1]


def test_an_export_stops_at_the_end_of_a_turn_though_the_runs_generation_config_is_lost(chat_run, monkeypatch):
    shutil.copytree(chat_run.parent, "copy")
    monkeypatch.chdir("copy")
    Path("run/setup/generation_config.json").unlink()
    export_checkpoint("run", Path("out"))
    again, first = (json.loads(Path(folder, "generation_config.json").read_text()) for folder in ("out", "run/model"))
    assert again["eos_token_id"] == first["eos_token_id"] and len(first["eos_token_id"]) == 2


@pytest.mark.parametrize("name", ["model", "checkpoints/step-80"])
def test_generate_answers_a_prompt_and_stops_at_the_end_of_the_turn(chat_run, name):
    result = generate(chat_run / name, "hi", chat=True, temperature=0)
    assert (result.text, result.stopped_by) == ("hello", "end_token")


def test_without_a_prompt_the_command_holds_a_conversation(chat_run):
    done = CliRunner().invoke(app, ["generate", str(chat_run), "--chat", "--temperature", "0"], input="hi\n\nhi\n")
    assert (done.exit_code, done.stdout) == (0, "hello\nagain?\n")


@pytest.mark.parametrize(
    ("template", "written", "content"),
    [
        ("gpt-oss", " thinks<|say|>Hm<|end|><|start|>assistant<|say|>A", "A"),
        ("cohere", "A<|end_response|>", "A"),
        ("qwen3", "<think>Hm</think>A", "<think>Hm</think>A"),
    ],
)
def test_a_conversation_keeps_an_answer_without_the_markers_that_the_template_writes(template, written, content):
    assert answer_in(with_template(template).with_special_tokens(["<think>", "</think>"]), written) == content


def test_a_base_model_cannot_chat_and_each_card_says_what_its_model_is(chat_run):
    base = chat_run.with_name("base")
    with pytest.raises(UserError, match="has no chat template"):
        generate(base, "hi", chat=True)
    assert "not tuned to follow instructions" in (base / "model/README.md").read_text()
    card, names = (chat_run / "model/README.md").read_text(), {}
    example = card.split("```")[1].removeprefix("python")
    exec(example.replace("this model's folder or Hub name", str(chat_run / "model")), names)
    assert "It is a chat model" in card
    assert names["inputs"].input_ids[0].tolist() == [257, *b"user\nHello", 258, 10, 257, *b"assistant\n"]


def test_a_template_file_brings_its_special_tokens_to_a_tokenizer_that_we_train():
    template = "{% for m in messages %}<|{{ m.role }}|><|sep|>{{ m.content }}<|done|>{% endfor %}"
    Path("mine.jinja").write_text(template, encoding="utf-8-sig")
    train_tokenizer([prose()], 270, "mine.jinja").save("saved")
    ours, stock = load_tokenizer("saved"), transformers.AutoTokenizer.from_pretrained("saved")
    assert (len(stock), stock.chat_template) == (270, template)
    assert stock.encode("<|endoftext|><|sep|><|done|><|user|><|assistant|><|system|>") == list(range(264, 270))
    assert ours.stop_ids == [266, 264]
    with pytest.raises(UserError, match="should be `chatml` or a Jinja file"):
        load_tokenizer("bytes", chat_template="chatlm")


def test_a_template_that_is_not_jinja_is_refused_by_its_line():
    Path("broken.jinja").write_text("{% for m in messages %}\n{{ m.content }")
    with pytest.raises(UserError, match=r"broken.jinja, line 2: unexpected '}'"):
        load_tokenizer("bytes", chat_template="broken.jinja")


def test_an_empty_template_is_refused_by_name():
    Path("empty.jinja").touch()
    with pytest.raises(UserError, match=r"empty.jinja is an empty file"):
        load_tokenizer("bytes", chat_template="empty.jinja")


@pytest.mark.parametrize("test", ["!=", "=="])
def test_a_template_that_needs_or_refuses_a_system_prompt_still_gives_its_end_of_turn(test):
    refusal = f"{{{{ raise_exception('No') if messages[0].role {test} 'system' }}}}"
    Path("strict.jinja").write_text(refusal + "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}")
    assert load_tokenizer("bytes", chat_template="strict.jinja").stop_ids == [257, 256]
