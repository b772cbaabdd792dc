"""`format: chat` from files to blocks, and ids that come with `labels`."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from pipeline.corpus.statistics import shown_block
from pipeline.data import BlockDataset
from pipeline.data.corpus import prepare
from pipeline.errors import UserError
from pipeline.ingest.readers import conversations
from tests.data.corpora import documents_in, every_block, prepared, sentences, settings, write
from tests.tokenization.templates import CALL, TEMPLATES, TOOLS, WITH_A_CALL, said, template_file, turns


def lines(rows) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, writer=pyarrow.parquet.write_table) -> bytes:
    writer(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


def as_csv(rows, **dialect) -> bytes:
    csv.writer(out := io.StringIO(), **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue().encode()


PAIRS = [("Who?", "NA"), ('A "b", c', "007\n\xe9")]
MESSAGES = [{"id": 1, "messages": turns(*pair)} for pair in PAIRS]
SHAREGPT = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS]
COMPLETIONS = [{"prompt": question, "completion": answer} for question, answer in PAIRS]
FILES = {
    "messages.jsonl.gz": gzip.compress(lines(MESSAGES)),
    "no-ending": lines(MESSAGES),
    "bare.jsonl": b"\n" + lines(MESSAGES[:1]) + lines([MESSAGES[1]["messages"]]),
    "sharegpt.json": json.dumps(SHAREGPT, indent=1).encode(),
    "completions.jsonl": lines(COMPLETIONS),
    "lists.jsonl": lines({"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]} for pair in PAIRS),
    "lists.csv": as_csv(
        [{"prompt": json.dumps(turns(q)), "completion": json.dumps(turns(q, a)[1:])} for q, a in PAIRS]
    ),
    "parts.jsonl": lines({"messages": turns(q, [{"type": "text", "text": a}])} for q, a in PAIRS),
    "pandas.json": json.dumps({"messages": {index: row["messages"] for index, row in enumerate(MESSAGES)}}).encode(),
    "messages.parquet": table(MESSAGES),
    "sharegpt.arrow": table(SHAREGPT, pyarrow.feather.write_feather),
    "completions.parquet": table(COMPLETIONS),
    "completions.csv": as_csv(COMPLETIONS, delimiter=";").replace(b"prompt", b"Prompt"),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a, "text": "-"} for q, a in PAIRS]).encode(),
    "alpaca.csv": as_csv([{"instruction": q, "output": a, "history": "[]"} for q, a in PAIRS]),
    "kto.parquet": table([row | {"label": truth} for row in COMPLETIONS for truth in (False, True)]),
    "messages.csv": as_csv([{"messages": json.dumps(row["messages"])} for row in MESSAGES]),
}


def chats(files, block_size=128, origin="files", **data):
    return prepared({origin: files, "format": "chat"}, chat_template="chatml", block_size=block_size, **data)


def in_chatml(question: str, answer: str) -> tuple[list[int], list[int]]:
    """Its inputs and labels, by hand."""
    asked = [257, *b"user\n", *question.encode(), 258, 10, 257, *b"assistant\n"]
    return [*asked, *answer.encode(), 258, 10], [*[-100] * (len(asked) - 1), *answer.encode(), 258, -100, -100]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_in_every_file_gives_the_same_conversations(name):
    stream = chats(write(name, FILES[name])).train
    assert documents_in(every_block(stream, 128, mask_documents=False))[:-1] == [in_chatml(*pair) for pair in PAIRS]
    assert (stream.documents, stream.text_bytes, stream.labelled) == (2, 8, 10)


def test_a_dataset_folder_gives_them_too():
    write("dataset/data/train-0.parquet", FILES["messages.parquet"])
    assert chats("dataset", origin="hub").train.digest == chats(write("a.jsonl", lines(MESSAGES))).train.digest


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}, *turns("a", "b")]}, "the role 'narrator' is unknown"),
        ({"messages": turns("a")}, "has no answer"),
        ({"prompt": "a", "completion": " "}, "an answer is empty"),
        ({"messages": turns("a", "b")[1:]}, "question is missing"),
        ({"messages": [{"role": "system", "content": "a"}, *turns("a", "b")[1:]]}, "question is missing"),
        ({"messages": turns("a", "b", "", "d")}, "question is missing"),
        ({"messages": [*turns("a"), said("assistant", "b", weight=0.5)]}, "'weight' should say whether to learn"),
        ({"messages": turns("a", "b"), "label": 3}, "'label' should say whether to learn"),
        ({"messages": turns("a", "b" * 200)}, "not even its first answer ends within a block of 128.*needs 222"),
        ({"messages": turns([{"type": "image_url", "image_url": "a.png"}], "b")}, "part of the type 'image_url'"),
        ({"messages": turns([{"type": "text", "text": "a", "image": "a.png"}], "b")}, "part of a message has 'image'"),
        ({"messages": [said("user", "a", images=["a.png"]), said("assistant", "b")]}, "a message has 'images'"),
        ({"messages": [said("user", "a", reasoning="c"), said("assistant", "b")]}, "user's message has reasoning"),
        ({"messages": [*turns("a"), said("assistant", "b", thinking="c", reasoning="d")]}, "they differ"),
        ({"messages": [*turns("a"), said("assistant", tool_calls=[{"name": "f", "arguments": "{"}])]}, "not JSON"),
        ({"messages": [*turns("a"), said("assistant", tool_calls=[{"arguments": {}}])]}, "should have a name"),
        ({"messages": turns("a", "b", system="c"), "system": "d"}, "different system prompts"),
        ({"messages": turns("a", "b"), "tools": {"name": "f"}}, "'tools' should be a list"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"messages": 1}}, "not a row's to set"),
        ({"instruction": "a", "output": "b", "history": ["c", "d"]}, "list of pairs"),
        ({"messages": turns("a", 7)}, "is not text"),
        ({"messages": turns("a", "\ud800")}, "surrogate"),
        ({"messages": "a"}, "not JSON"),
        ({"prompt": str(turns("a")), "completion": "b"}, "'prompt' should be a list of messages.*not JSON"),
        ({"question": "a"}, "no conversation.*'question'"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_or_counted(row, message):
    path = write("a.jsonl", lines([MESSAGES[0], row, MESSAGES[1]]))
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        chats(path)
    source = chats(path, skip_bad_rows=True)
    assert (source.outcome.broken, source.train.documents) == (1, 2)


def texts_of(rows, name="a.jsonl", template="glm", block_size=256, source=None, **data):
    """The stored blocks without their padding, with what is learned in brackets."""
    path = write(name, rows if isinstance(rows, bytes) else lines(rows))
    wanted = {"files": path, "format": "chat", **(source or {})}
    corpus = prepare(settings(wanted, chat_template=template_file(template), block_size=block_size, **data))
    stream = corpus.sources[0].train
    blocks = [shown_block(stream, at, block_size, corpus.tokenizer) for at in range(0, len(stream) - 1, block_size)]
    return "".join(block.rpartition("[")[0] if block.endswith("of padding]") else block for block in blocks)


AS_TEXT = {"name": "add", "arguments": '{"a": 1.5}'}
BARE = [tool["function"] for tool in TOOLS]
CALLING = {
    "openai.jsonl": {"messages": WITH_A_CALL, "tools": TOOLS},
    "as-text.jsonl": {
        "messages": [*turns("Q"), said("assistant", None, tool_calls=json.dumps([AS_TEXT])), *WITH_A_CALL[2:]],
        "tools": json.dumps(TOOLS),
    },
    "kwargs.jsonl": {"messages": WITH_A_CALL, "chat_template_kwargs": json.dumps({"tools": TOOLS})},
    "functions.jsonl": {
        "messages": [*turns("Q"), said("assistant", function_call=AS_TEXT), said("function", "R"), WITH_A_CALL[3]],
        "functions": BARE,
    },
    "sharegpt.jsonl": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in [
                ("human", "Q"),
                ("function_call", json.dumps(CALL["function"])),
                ("observation", "R"),
                ("gpt", "A"),
            ]
        ],
        "tools": json.dumps(BARE),
    },
}
OTHER_CALL = {"type": "function", "function": {"name": "other", "arguments": {"b": "c"}}}
# In a table, the first row's arguments get this one's key too.
SKIPPED = {"messages": [*turns("Q"), said("assistant", tool_calls=[OTHER_CALL], weight=0)], "tools": None}
CALLING_FILES = {name: lines([row]) for name, row in CALLING.items()} | {
    "array.json": json.dumps([CALLING["openai.jsonl"]], indent=1).encode(),
    "table.parquet": table([CALLING["openai.jsonl"], SKIPPED]),
    "table.csv": as_csv([{key: json.dumps(value) for key, value in CALLING["openai.jsonl"].items()}]),
}


@pytest.mark.parametrize("name", CALLING_FILES)
def test_every_way_to_write_a_tool_call_gives_the_same_conversation(name):
    called = '<|user|>Q<|assistant|>⟦<call>add{"a": 1.5}</call><|tool|>⟧R<|assistant|>⟦A<|user|>⟧'
    assert texts_of(CALLING_FILES[name], name) == json.dumps(TOOLS[0]) + called


FIRST_NOT_LEARNED = "<|user|>Q<|assistant|>A<|user|>R<|assistant|>⟦B<|user|>⟧"
BOTH_LEARNED = "<|user|>Q<|assistant|>⟦A<|user|>⟧R<|assistant|>⟦B<|user|>⟧"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        *(
            ({"messages": [*turns("Q"), said("assistant", "A", **mark), *turns("R", "B")]}, FIRST_NOT_LEARNED)
            for mark in ({"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}, {"masked": True})
        ),
        ({"prompt": turns("Q", "A", "R"), "completion": "B", "label": True}, FIRST_NOT_LEARNED),
        ({"messages": [*turns("Q", "A", "R", "B", "S"), said("assistant", "C", weight=0)]}, BOTH_LEARNED),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]], "label": "maths"}, BOTH_LEARNED),
        (
            {"instruction": "Q", "input": "R", "output": "A", "system": "S"},
            "<|system|>S<|user|>Q\nR<|assistant|>⟦A<|user|>⟧",
        ),
        ({"messages": [said("developer", "S"), *turns("Q", "A")]}, "<|developer|>S<|user|>Q<|assistant|>⟦A<|user|>⟧"),
    ],
)
def test_a_row_says_which_answers_are_learned(row, expected):
    assert texts_of([row]) == expected


def test_json_that_answers_a_plain_prompt_is_text():
    answer = json.dumps(turns("Q", "A"))
    assert texts_of([{"prompt": "R", "completion": answer}]) == f"<|user|>R<|assistant|>⟦{answer}<|user|>⟧"


@pytest.mark.parametrize(
    ("prompt", "chosen", "expected"),
    [(turns("Q", "A", "R"), turns("R", "B")[1:], FIRST_NOT_LEARNED), ("Q", turns("Q", "A", "R", "B"), BOTH_LEARNED)],
)
def test_a_chosen_answer_follows_the_prompt_unless_it_has_its_question(prompt, chosen, expected):
    content = table([{"prompt": prompt, "chosen": chosen, "rejected": turns("R", "C")[1:]}])
    assert texts_of(content, "a.parquet", source={"text_field": "chosen"}) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_text_field_is_a_path_and_what_is_unused_is_named_once(name, capsys):
    variables = {"greeting": "Good day", "enable_thinking": False, "python_tools": []}
    rows = [
        {"id": n, "data": {"turns": turns("Q", answer)}, "chat_template_kwargs": variables}
        for n, answer in enumerate("AB")
    ]
    content = lines(rows) if name == "a.jsonl" else table(rows)
    text = texts_of(content, name, "{{ greeting }}" + TEMPLATES["glm"], source={"text_field": "data.turns"})
    assert text == "".join(f"Good day<|user|>Q<|assistant|>⟦{answer}<|user|>⟧" for answer in "AB")
    assert capsys.readouterr().err.count("unused: the column 'id', chat_template_kwargs.enable_thinking.") == 1


def test_each_reason_for_cutting_or_skipping_is_counted_with_an_example(capsys, monkeypatch):
    monkeypatch.setattr(conversations, "MOST_MESSAGES", 6)
    rows = [
        *[{"prompt": "Q", "completion": "A", "label": False}] * 2,
        {"messages": turns("Q", "A", "R", "B", "S", "C" * 30)},
        {"messages": turns("Q", "D", "R")},
        {"messages": turns("Q", "E" * 30)},
        {"messages": turns("Q")},
        {"messages": turns(*"QF" * 4)},
    ]
    text = texts_of(rows, block_size=20, skip_bad_rows=True)
    assert "".join(part[0] for part in text.split("⟦")[1:]) in ("ABDFFF", "ABFFFD") and "S" not in text
    printed = capsys.readouterr().err
    for line in (
        "2 broken, 2 not to be learned",
        "2 skipped, such as {}1: it is marked as not to be learned",
        "1 cut short, at {}3: it is longer than a block of 20 tokens, and keeps the whole turns that fit",
        "1 cut short, at {}4: it ends with messages that are not learned",
        "1 broken, at {}5: not even its first answer",
        "1 broken, at {}6: the conversation has no answer",
        "1 cut short, at {}7: it has over 6 messages",
    ):
        assert line.format(f"{Path('a.jsonl').absolute()}, line ") in printed


def test_a_cut_conversation_counts_only_what_is_kept_and_one_that_just_fits_is_not_cut():
    source = chats(write("a.jsonl", lines([{"messages": turns("Q", "A" * 12, "R", "B")}])), 33)
    assert (source.train.labelled, source.train.text_bytes, source.train.documents) == (13, 12, 1)
    assert not chats(write("b.jsonl", lines([{"messages": turns("Q", "A" * 12)}])), 33).outcome.reasons


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_a_conversation_of_several_sequences_stays_on_one_side_and_none_of_them_is_a_duplicate(share):
    rows = [{"messages": turns(*(f"{text} {n}" for n in range(6)))} for text in sentences(30, words=2)]
    source = {"files": write("a.jsonl", lines(rows * 2)), "format": "chat"}
    found = prepared(source, chat_template=template_file("qwen3"), block_size=512, validation=share, dedup=True)
    assert found.validation.documents % 3 == 0 < found.validation.documents
    assert found.outcome.duplicates % 3 == 0 and found.train.documents % 3 == 0 < found.train.documents


def test_the_tokens_depend_on_chat_date_and_one_that_no_template_writes_is_named(capsys):
    rows, template = [{"messages": turns("Q", "A")}], "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["glm"]
    assert texts_of(rows, template=template).startswith("01 Jan 2025<|user|>")
    assert texts_of(rows, template=template, chat_date="2030-05-06").startswith("06 May 2030<|user|>")
    assert "chat_date" not in capsys.readouterr().err
    texts_of(rows, chat_date="2030-05-06")
    assert "data.chat_date is not used" in capsys.readouterr().err


def test_a_template_is_asked_for_and_its_refusal_is_named():
    source = {"files": write("a.jsonl", lines(MESSAGES)), "format": "chat"}
    with pytest.raises(UserError, match=r"data.chat_template=chatml"):
        prepared(source)
    Path("strict.jinja").write_text(
        "{{ raise_exception('No system prompt') if messages[0].role != 'system' }}" + TEMPLATES["llama"]
    )
    with pytest.raises(UserError, match=r"a.jsonl, line 1: the chat template refuses.*No system prompt"):
        prepared(source, chat_template="strict.jinja")


@pytest.mark.parametrize("share", [0.01, 0.2])
def test_conversations_stay_whole_through_the_split_and_the_blocks(share):
    pairs = [(text[:20], text[20:]) for text in sentences(100, words=8)]
    path = write("a.jsonl", lines({"messages": turns(*pair)} for pair in pairs))
    source = chats(path, 256, validation=share)
    assert source.outcome.by_position == (share == 0.01) and source.validation.documents
    found = [each for stream in (source.train, source.validation) for each in documents_in(every_block(stream, 256))]
    assert sorted(each for each in found if set(each[1]) != {-100}) == sorted(in_chatml(*pair) for pair in pairs)


def test_a_trained_tokenizer_has_the_templates_tokens_within_its_size():
    path = write("a.jsonl", lines({"prompt": "a", "completion": text} for text in sentences(50)))
    tokenizer = prepare(
        settings({"files": path, "format": "chat"}, tokenizer={"train": 300}, chat_template="chatml")
    ).tokenizer
    assert (tokenizer.vocab_size, tokenizer.special_tokens[-1]) == (300, "<|im_end|>")


LABELLED = [
    {"input_ids": [5, 6, 256, 8], "labels": [-100, -100, 256, 8]},
    {"input_ids": [1, 2, 3], "labels": [1, 2, -100]},
]


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", lines(LABELLED)), ("a.parquet", table(LABELLED))], ids=["JSON", "Parquet"]
)
def test_a_labels_column_is_honoured(name, content):
    stream = prepared({"files": write(name, content), "format": "tokens"}, block_size=7).train
    expected = [([5, 6, 256, 8], [-100, 256, 8, -100]), ([1, 2, 3], [2, -100, -100])]
    assert documents_in(every_block(stream, 7, mask_documents=False)) == expected
    with pytest.raises(UserError, match="would see each other"):
        BlockDataset(stream.path, 7)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([6, 7, -100], "Don't shift"), ([5, 6], "for each id"), ([5, -100, -100], "nothing to learn")],
)
def test_labels_that_cannot_be_right_are_refused(labels, message):
    path = write("a.parquet", table([LABELLED[0], {"input_ids": [5, 6, 7], "labels": labels}]))
    with pytest.raises(UserError, match=f"a.parquet, row 2: .*{message}"):
        prepared({"files": path, "format": "tokens"})
