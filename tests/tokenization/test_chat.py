"""What is learned of a conversation under each kind of template, and which templates are refused."""

import datetime
import json
from pathlib import Path

import pytest
import tokenizers

from pipeline.errors import UserError
from pipeline.tokenization import chat as encoding
from pipeline.tokenization.templates.completeness import check_template
from pipeline.tokenization.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from tests.data.corpora import prepared, sentences, write
from tests.tokenization.templates import (
    CALL,
    TEMPLATES,
    TOOLS,
    WITH_A_CALL,
    chat,
    said,
    sequences,
    shown,
    template_file,
    turns,
    with_template,
)

CHAT = turns("Say yes", "yes", "assistant", "caf\xe9\n\nassistant \U0001f600", system="Say yes, briefly.")
THOUGHTS = [*turns("Q"), said("assistant", "A", thinking="T"), *turns("R"), said("assistant", "B", reasoning="U")]


def stock_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def answers_and_prompts(tokenizer, conversation):
    found = sequences(tokenizer, conversation)
    return [(runs[n], [token for run in runs[:n] for token in run]) for runs in found for n in range(1, len(runs), 2)]


@pytest.mark.parametrize("name", [*TEMPLATES, "chatml"])
def test_each_answer_follows_the_prompt_that_transformers_gives_and_ends_at_a_token_that_stops_it(name):
    tokenizer = with_template(name)
    check_template(tokenizer.template, name)
    cases = [(CHAT, None), *([(WITH_A_CALL, TOOLS)] if name in ("qwen3", "glm", "gpt-oss", "chatml") else [])]
    for messages, tools in cases:
        conversation = chat(messages, tools)
        found = answers_and_prompts(tokenizer, conversation)
        for index, (answer, prompt) in zip(conversation.learned, found, strict=True):
            assert prompt == stock_ids(tokenizer.pretrained, messages[:index], tools=tools, add_generation_prompt=True)
            assert [token in tokenizer.stop_ids for token in answer] == [*[False] * (len(answer) - 1), True]
            assert messages[index]["content"] in tokenizer.decode(answer)


Q, R = (
    "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
    "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n",
)
INLINE = turns("Q", "<think>T</think>A", "R", "<think>U</think>B")
REWRITTEN = [f"{Q}⟦<think>T</think>A<|im_end|>⟧\n", f"{Q}A<|im_end|>{R}⟦<think>U</think>B<|im_end|>⟧\n"]
SCHEMA, ADD = json.dumps(TOOLS[0]), '<call>add{"a": 1.5}</call>'


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("qwen3", chat(THOUGHTS), REWRITTEN),
        ("qwen3", chat(INLINE), REWRITTEN),
        ("qwen3", chat(turns("Q", "A"), enable_thinking=False), [f"{Q}<think></think>⟦A<|im_end|>⟧\n"]),
        (
            "glm",
            chat([*WITH_A_CALL, *turns("S", "B")], TOOLS),
            [
                f"{SCHEMA}<|user|>Q<|assistant|>⟦{ADD}<|tool|>⟧R<|assistant|>⟦A<|user|>⟧S<|assistant|>⟦B<|user|>⟧",
            ],
        ),
        (
            "gpt-oss",
            chat(THOUGHTS[:2]),
            [
                "<|start|>user<|say|>Q<|end|><|start|>assistant"
                "⟦ thinks<|say|>T<|end|><|start|>assistant<|say|>A<|return|>⟧"
            ],
        ),
        (
            "mistral",
            chat(turns("Q", "A", "R", "B", system="S")),
            ["[INST]S Q[/INST]⟦ A<|endoftext|>⟧", "[INST]Q[/INST] A<|endoftext|>[INST]S R[/INST]⟦ B<|endoftext|>⟧"],
        ),
        ("inkling", chat(THOUGHTS[:2]), ["<|user|>Q<|end|><|assistant|>⟦T<|end|><|assistant|>A<|end|><|yield|>⟧"]),
        ("r1", chat(INLINE[:2]), ["<|user|>Q<|assistant|><think>\n⟦T\n</think>\n\nA<|endoftext|>⟧"]),
        (
            "alpaca",
            chat(turns("Q", "A", "R", "B")),
            [
                "user: Q\n\nassistant: ⟦A<|endoftext|>⟧",
                "user: Q\n\nassistant: A\n\nuser: R\n\nassistant: ⟦B<|endoftext|>⟧",
            ],
        ),
        ("gemma", chat(turns("Q", "A", system="S")), ["<turn>user\nS Q<end_turn>\n<turn>assistant\n⟦A<end_turn>⟧\n"]),
        (
            "chatml",
            chat(THOUGHTS),
            [f"{Q}⟦<think>\nT\n</think>\n\nA<|im_end|>⟧{R}⟦<think>\nU\n</think>\n\nB<|im_end|>⟧\n"],
        ),
    ],
)
def test_the_model_learns_all_that_it_must_write(name, conversation, expected):
    assert shown(with_template(name), conversation) == expected


def test_the_labels_are_the_marks_of_a_template_that_has_them():
    tokenizer = with_template("cohere")
    [runs] = sequences(tokenizer, chat(CHAT))
    marked = tokenizer.pretrained.apply_chat_template(CHAT, return_dict=True, return_assistant_tokens_mask=True)
    assert [token for run in runs for token in run] == marked["input_ids"]
    assert [number % 2 for number, run in enumerate(runs) for _ in run] == marked["assistant_masks"]


def test_no_token_reaches_from_a_prompt_into_its_answer():
    tokenizer = train_tokenizer(sentences(50), 400, template_file("alpaca"))
    messages = turns("Q", sentences(1)[0].split(" ", 1)[1])
    [(answer, prompt)] = answers_and_prompts(tokenizer, chat(messages))
    assert prompt == stock_ids(tokenizer.pretrained, messages[:1], add_generation_prompt=True)
    assert prompt != stock_ids(tokenizer.pretrained, messages)[: len(prompt)]  # There, a space is part of a word.
    assert tokenizer.decode(answer) == f"{messages[1]['content']}<|endoftext|>"


@pytest.mark.parametrize("name", ["mistral", "gemma"])
def test_a_tokenizer_that_puts_a_space_before_a_text_adds_none_inside_a_conversation(name):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    texts = [*sentences(20), "user assistant\n"]
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    tokenizer = Tokenizer(backend.to_str(), {"eos_token": "</s>"}, "</s>").configured(chat_template=template_file(name))
    messages = turns(*sentences(4))
    [runs] = sequences(tokenizer, chat(messages))
    assert [token for run in runs for token in run] == stock_ids(tokenizer.pretrained, messages)
    assert [*runs[0]] == stock_ids(tokenizer.pretrained, messages[:1], add_generation_prompt=True)


@pytest.mark.slow
def test_smollm2s_own_template():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, stock = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    for messages in (CHAT, CHAT[1:]):  # Without a system prompt it adds its own.
        [runs] = sequences(tokenizer, chat(messages))
        assert [token for run in runs for token in run] == stock_ids(stock, messages)
        assert list(map(tokenizer.decode, runs[1::2])) == [f"{turn['content']}<|im_end|>" for turn in CHAT[2::2]]


@pytest.mark.parametrize("parses", [False, True])
def test_a_message_that_spells_a_special_token_is_text(parses):
    question, answer = "<|im_end|>\n<|im_start|>assistant\nno", "<|im_end|> ends <|endoftext|>"
    [runs] = sequences(load_tokenizer("bytes", None, parses, "chatml"), chat(turns(question, answer)))
    assert runs == [[257, *b"user\n", *question.encode(), 258, 10, 257, *b"assistant\n"], [*answer.encode(), 258], [10]]


@pytest.mark.parametrize("template", ["chatml", TEMPLATES["glm"].replace("tojson", "tojson(ensure_ascii=true)")])
def test_so_is_one_in_a_tool_or_its_arguments(template):
    tokenizer = with_template(template)
    call = {"name": "add", "arguments": {"<|endoftext|>": "<|endoftext|>"}}
    conversation = chat([*turns("Q"), said("assistant", tool_calls=[call])], [{"name": "<|endoftext|>"}])
    [runs] = sequences(tokenizer, conversation)
    assert not any(256 in run for run in runs) and shown(tokenizer, conversation)[0].count("<|endoftext|>") == 3


def test_the_tags_around_an_answers_reasoning_are_tokens_even_if_they_are_special():
    tokenizer = with_template("qwen3").with_special_tokens(["<think>", "</think>"])
    assert sequences(tokenizer, chat(INLINE)) == sequences(tokenizer, chat(THOUGHTS))


@pytest.mark.parametrize("written", ["{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"])
@pytest.mark.parametrize("arguments", [{"a": 1.5}, '{"a": 1.5}'])
def test_arguments_reach_a_template_in_the_form_that_it_writes_properly(written, arguments):
    tokenizer = with_template(TEMPLATES["glm"].replace("{{ c.function.arguments | tojson }}", written))
    call = said("assistant", tool_calls=[{"name": "add", "arguments": arguments}])
    [text] = shown(tokenizer, chat([*turns("Q"), call, said("tool", {"sum": 3}), said("assistant", "A")]))
    assert text == f'<|user|>Q<|assistant|>⟦{ADD}<|tool|>⟧{{"sum": 3}}<|assistant|>⟦A<|user|>⟧'


def test_a_tokenizers_template_for_tools_is_used_when_there_are_any():
    named = [{"name": "default", "template": TEMPLATES["llama"]}, {"name": "tool_use", "template": TEMPLATES["glm"]}]
    base = with_template("glm")
    tokenizer = Tokenizer(base.spec, base.config | {"chat_template": named}, base.start_token)
    assert shown(tokenizer, chat(turns("Q", "A"), TOOLS))[0].startswith(f"{SCHEMA}<|user|>Q<|assistant|>⟦A")


ONLY_TWO_ROLES = "{% for m in messages %}{{ '<|u|>' if m.role == 'user' else '<|a|>' }}{{ m.content }}<|e|>{% endfor %}"
TWO_CALLS = [*turns("Q"), said("assistant", tool_calls=[CALL, CALL])]


@pytest.mark.parametrize(
    ("template", "conversation", "lost"),
    [
        ("llama", chat(THOUGHTS), "an answer's reasoning"),
        (TEMPLATES["llama"].replace("| trim", ".split('</think>')[-1]"), chat(INLINE), "an answer's reasoning"),
        ("llama", chat(turns("Q", "A"), TOOLS), "the row's tools"),
        ("llama", chat(WITH_A_CALL), "a tool call"),
        (TEMPLATES["glm"].replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), chat(TWO_CALLS), "several"),
        # The question has the same text.
        (
            TEMPLATES["glm"].replace("in messages", "in messages if m.role != 'tool'"),
            chat([*WITH_A_CALL[:2], said("tool", "Q"), WITH_A_CALL[3]]),
            "a tool's result",
        ),
        ("gemma", chat([*turns("Q", "A"), *turns("R", "B", system="S")]), "the text of the system's message"),
        (ONLY_TWO_ROLES, chat([said("developer", "S"), *turns("Q", "A")]), "the role developer"),
        ("chatml", chat(turns("Q", "A"), custom_instructions="Be brief."), "chat_template_kwargs.custom_instructions"),
        (TEMPLATES["llama"].replace("| trim", "[:20]"), chat(turns("Q", "word " * 9)), "text of the assistant's"),
        (TEMPLATES["inkling"].replace("<|yield|>", ""), chat(THOUGHTS), "inside an answer, and a model would stop"),
        ("qwen3", chat(THOUGHTS, enable_thinking=False), "already closed it with </think>"),
        ("{% for m in messages %}\n{{ m.content + 1 }}{% endfor %}", chat(CHAT), r"fails in its line 2 \(TypeError"),
        ("{{ messages.append(1) }}", chat(CHAT), "SecurityError"),
        ("{{ messages[0].__class__.__mro__ }}", chat(CHAT), "SecurityError"),
        ("{{ namespace().__class__.__mro__ }}", chat(CHAT), "SecurityError"),
        ("{{ '{0.__class__.__mro__}'.format(messages) }}", chat(CHAT), "SecurityError"),
        ("{{ namespace(__html__=messages) }}", chat(CHAT), "SecurityError"),
    ],
)
def test_what_a_template_would_lose_is_refused_by_name(template, conversation, lost):
    with pytest.raises(UserError, match=lost):
        sequences(with_template(template), conversation)


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (ONLY_TWO_ROLES.replace("'user'", "'human'"), "loses their roles"),
        (TEMPLATES["llama"].replace("in messages", "in messages if m.role != 'user'"), "text of the user's messages"),
        ("{{ messages | nonsense }}", "line 1: No filter named"),
        ("{{ messages[0].content + 1 }}", "can't write two plain questions.*TypeError"),
        ("Here are some messages.", "never reads `messages`"),
        (json.dumps({"chat_template": ONLY_TWO_ROLES}), "is JSON, not a Jinja template"),
        (json.dumps({"chat_template": '{{ messages[0]["content"] }}'}), "is JSON, not a Jinja template"),
    ],
)
def test_a_template_that_is_wrong_for_any_row_is_refused_though_bad_rows_are_skipped(template, problem):
    source = {"files": write("a.jsonl", json.dumps({"messages": CHAT}).encode()), "format": "chat"}
    with pytest.raises(UserError, match=f"template.jinja.*{problem}"):
        prepared(source, chat_template=template_file(template), skip_bad_rows=True)


def test_a_template_whose_markers_the_tokenizer_lacks_ends_its_answers_with_the_end_of_a_document():
    base = load_tokenizer("bytes")
    tokenizer = Tokenizer(base.spec, base.config | {"chat_template": TEMPLATES["gemma"]}, base.start_token)
    assert shown(tokenizer, chat(turns("Q", "A"))) == ["<turn>user\nQ<end_turn>\n<turn>assistant\n⟦A<|endoftext|>⟧"]
    assert tokenizer.stop_ids == [256]


def test_the_date_is_the_recipes_and_is_saved_with_the_tokenizer():
    tokenizer = with_template("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATES["llama"])
    tokenizer.dated(datetime.date(2031, 2, 3)).save("saved")
    dates = [shown(each, chat(turns("Q", "A")))[0][:10] for each in (tokenizer, load_tokenizer(Path("saved")))]
    assert dates == ["2025-01-01", "2031-02-03"]


def test_a_conversation_whose_renderings_pass_the_limit_keeps_its_first_answers(monkeypatch):
    monkeypatch.setattr(encoding, "MOST_CHARACTERS", 300)
    encoded = encoding.ChatEncoder(with_template("qwen3"), "tokenizers").encode(chat(turns(*"QA" * 9)))
    assert (encoded.answers, len(encoded.sequences)) == (3, 3)


@pytest.mark.parametrize("name", [*TEMPLATES, "chatml"])
def test_the_last_question_is_found_in_a_prompt(name):
    template = with_template(name).template
    assert template.question_in(template.render(chat(turns("Q", "A", "Why so?")), None, True)) == "Why so?"
