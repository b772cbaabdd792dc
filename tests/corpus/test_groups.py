"""`group_by`. Each document begins with the name of its group, so that the streams say where it went."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from pipeline import UserError, load_recipe
from pipeline.corpus import tokenizer_training
from pipeline.corpus.groups import chosen_groups
from pipeline.data.corpus import prepare
from pipeline.ingest import rounds
from pipeline.runs.lineage import prepare_corpus
from tests.data.corpora import as_tar, as_zip, prepared, resumed, sentences, settings, stream_text, write
from tests.runs_for_tests import train_here

NAMES = [f"repo{letter}" for letter in "abcdefghijk"]
ROWS = [(NAMES[n % 11], f"{NAMES[n % 11]} {text}") for n, text in enumerate(sentences(220))]


def repositories(rows=ROWS, folder="repos", ending="py"):
    for number, (group, text) in enumerate(rows):
        write(f"{folder}/{group}/src/{number}.{ending}", text.encode())
    return {"files": f"{folder}/**/*.{ending}", "group_by": "folder"}


def table(name, records, **keys):
    if name.endswith(".jsonl"):
        write(name, "".join(json.dumps(record) + "\n" for record in records).encode())
    elif name.endswith(".json"):
        write(name, json.dumps(records, indent=1).encode())
    elif name.endswith(".csv"):
        writer = csv.DictWriter(out := io.StringIO(), list(records[0]))
        writer.writeheader()
        writer.writerows(records)
        write(name, out.getvalue().encode())
    elif name.endswith(".arrow"):
        pyarrow.feather.write_feather(pa.Table.from_pylist(records), name)
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), name, row_group_size=70)
    return {"files": name, "group_by": "repo", **keys}


def records_of(rows=ROWS):
    return [{"text": text, "repo": group} for group, text in rows]


def groups_of(stream):
    return {word for text in stream_text(stream) for word in text.split() if word.startswith("repo")}


def assert_apart(source, names=NAMES):
    held_out, trained = groups_of(source.validation), groups_of(source.train)
    assert held_out and trained and not held_out & trained and held_out | trained == set(names)
    return held_out


def test_a_repository_is_on_one_side_even_where_the_share_is_far_less_than_one(capsys):
    source = prepared(repositories(), validation=0.005)
    assert len(assert_apart(source)) == 1 and (source.validation.documents, source.train.documents) == (20, 200)
    assert "held out 1 of the 11 groups, by folder" in capsys.readouterr().err
    assert len(assert_apart(prepared(repositories(), validation=0.27))) == 3
    ungrouped = prepared("repos", validation=0.27)
    assert len(groups_of(ungrouped.validation) & groups_of(ungrouped.train)) > 8


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_a_column_gives_the_split_that_folders_of_those_names_give(name):
    expected = assert_apart(prepared(repositories(), validation=0.2))
    assert assert_apart(prepared(table(name, records_of()), validation=0.2)) == expected
    if name != "a.csv":
        nested = [{"text": text, "meta": {"stars": 3, "repo": group}} for group, text in ROWS]
        assert assert_apart(prepared(table(f"b{name}", nested, group_by="meta.repo"), validation=0.2)) == expected
    with pytest.raises(UserError, match=r"no field 'ropo' \(the fields are: 'text', 'repo'\)\. Check .* group_by"):
        prepared(table(name, records_of(), group_by="ropo"), validation=0.2)


def test_the_folder_is_the_first_below_the_fixed_part_of_any_kind_of_pattern():
    expected = assert_apart(prepared(repositories(), validation=0.2))
    files = {str(path.relative_to("repos")): path.read_bytes() for path in Path("repos").rglob("*.py")}
    write("all.tar", as_tar({f"./{name}": content for name, content in files.items()}))
    braces, in_zip = "repos/{" + ",".join(NAMES) + "}/src", f"zip://*/src/*.py::{write('all.zip', as_zip(files))}"
    for pattern in ("repos", "./repos/repo*/src/*", braces, ["repos/repoa/src", "repos"], "all.tar", in_zip):
        assert assert_apart(prepared({"files": pattern, "group_by": "folder"}, validation=0.2)) == expected, pattern
    for name in NAMES:
        write(f"zips/{name}.zip", as_zip({key: text for key, text in files.items() if key.startswith(name)}))
    assert_apart(prepared({"files": "zips/*.zip", "group_by": "folder"}, validation=0.2))
    with pytest.raises(UserError, match="only one group by `group_by: folder`"):  # These very files have been read.
        prepared({"files": "*/repo?/**/*.py", "group_by": "folder"}, validation=0.2)


@pytest.mark.parametrize("ending", ["", "/**/*.py"])
def test_a_list_of_folders_that_may_be_groups_or_hold_them_is_refused(ending):
    repositories()
    with pytest.raises(UserError, match=r"can't tell whether repos/repoa\S* and repos/repob\S* are groups"):
        prepared({"files": [f"repos/{name}{ending}" for name in NAMES], "group_by": "folder"}, validation=0.2)


def test_a_number_is_one_group_however_it_is_stored_and_rows_without_a_group_are_trained_on(capsys):
    for name, kind in {"a.jsonl": int, "a.parquet": float, "a.csv": " {}.0 ".format}.items():
        records = [{"text": f"{text} {name}", "repo": kind(NAMES.index(group))} for group, text in ROWS[:50]]
        table(name, [*records, {"text": f"orphan of {name}", "repo": None}])
    source = prepared({"files": "a.*", "group_by": "repo"}, validation=0.5)
    assert_apart(source)
    assert (source.outcome.groups, source.outcome.without_group) == (11, 3)
    assert sum(text.count("orphan") for text in stream_text(source.train)) == 3
    assert "Documents that have none, and are trained on: 3." in capsys.readouterr().err
    with pytest.raises(UserError, match="has no group"):
        prepared(table("b.jsonl", [{"text": text, "repo": ""} for _, text in ROWS]), validation=0.1)
    with pytest.raises(UserError, match="is read as text, so there is no field 'repo'"):
        prepared(repositories() | {"group_by": "repo"})


def test_the_spellings_of_a_name_are_one_group():
    names = ["Caf\xe9", "cafe\u0301", " CAF\xc9", "other"]
    source = prepared(table("a.jsonl", records_of(zip(names * 5, sentences(20), strict=True))), validation=0.2)
    assert source.outcome.groups == 2


@pytest.mark.parametrize(
    ("sizes", "wanted", "expected"),
    [
        ([900, 30, 30, 30, 10], 50, [30, 30]),
        ([500, 300, 200], 5, [200]),
        ([1, 600, 90, 300], 20, [1, 90]),
        ([1, 999], 5, [1]),
        ([10, 10], 19, [10]),
        ([5] * 200, 50, [5] * 10),
    ],
)
def test_uneven_groups_give_about_the_share_and_never_all(sizes, wanted, expected):
    assert [sizes[n] for n in chosen_groups(np.arange(len(sizes)), np.array(sizes), wanted)] == expected


def test_no_later_round_has_a_held_out_group_and_a_lost_cache_gives_the_same_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "WHOLE_BELOW_BYTES", 50_000)
    monkeypatch.setattr(rounds, "FIRST_ROUND_BYTES", 30_000)
    names = [f"repo{number}" for number in range(40)]
    rows = [(names[n % 40], f"{names[n % 40]} {text}") for n, text in enumerate(sentences(1600))]
    data = settings(table("big.jsonl", records_of(rows)), validation=0.1, dedup=True, cache_dir="cache")
    corpus = prepare(data)
    source = corpus.sources[0]
    held_out = assert_apart(source, names)
    assert len(source.rounds.records) > 2 and 3 <= len(held_out) <= 6
    assert source.train.documents == 40 * (40 - len(held_out))
    assert source.outcome.left_out["of_held_out_groups"] == 40 * len(held_out) - source.validation.documents > 0
    digest, record = source.train.digest, corpus.record()
    shutil.rmtree("cache")
    assert resumed(data, record).sources[0].train.digest == digest


def test_a_group_that_one_source_or_a_listed_set_validates_on_is_trained_on_by_none():
    manuals = [(group, f"{group} {text}") for group in NAMES[:6] for text in sentences(9, seed=ord(group[-1]))]
    sources = [repositories(), repositories(manuals, ending="md") | {"name": "manuals"}]
    code, prose = prepare(settings(sources, validation=0.3)).sources
    assert groups_of(code.validation) != groups_of(prose.validation)
    held_out = groups_of(code.validation) | groups_of(prose.validation)
    assert groups_of(code.train) == set(NAMES) - held_out and groups_of(prose.train) == set(NAMES[:6]) - held_out
    assert groups_of(prepared(sources[0], validation=sources[1:]).train) == set(NAMES[6:])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_conversations_have_groups_and_the_column_is_not_called_unused(name, capsys):
    records = [{"prompt": text[::-1], "completion": text, "repo": group} for group, text in ROWS]
    assert_apart(prepared(table(name, records, format="chat"), validation=0.2, chat_template="chatml"))
    assert "unused" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["documents", "packed", "labelled"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_rows_of_ids_have_groups(name, layout):
    rows = [(group, list(f"{text} ".encode())) for group, text in ROWS]
    records = [{"input_ids": [*ids[:30], 32] if layout == "packed" else ids, "repo": group} for group, ids in rows]
    for record in records[::2] if layout == "labelled" else ():
        record["labels"] = [-100, -100, *record["input_ids"][2:]]
    source = prepared(table(name, records, format="tokens"), validation=0.2)
    assert source.validation.documents == 20 * len(assert_apart(source))


def test_the_tokenizer_learns_nothing_of_a_held_out_group(monkeypatch):
    train, learned = tokenizer_training.train_tokenizer, []
    monkeypatch.setattr(
        tokenizer_training, "train_tokenizer", lambda texts, *rest: train(learned.extend(texts) or learned, *rest)
    )
    corpus = prepare(settings(repositories(), validation=0.2, tokenizer={"train": 300}))
    held_out = corpus.sources[0].validation
    text = corpus.tokenizer.decode(held_out.read(0, len(held_out)))
    assert {name for name in NAMES if name in text} == {name for name in NAMES if name not in "".join(learned)} != set()


@pytest.mark.usefixtures("project")
def test_a_branch_trains_on_no_group_that_its_parent_held_out_and_validates_on_none_that_it_trained_on():
    run = ["train.steps=2", "eval.samples=0", f"data.sources={json.dumps([repositories()])}", "data.validation=0.27"]
    train_here(*run)
    held_out = groups_of(prepare_corpus(load_recipe("recipe.yaml", run)).sources[0].validation)
    repositories(
        [(name, f"{name} {text}") for name, text in zip(NAMES, sentences(11, seed=1), strict=True)], ending="c"
    )
    run += ["run_dir=branch", "train={branch_from: run, steps: 4}", "data.sources.0.files=repos"]

    def branch(*overrides):
        return prepare_corpus(load_recipe("recipe.yaml", [*run, *overrides])).sources[0]

    assert groups_of(branch("data.validation=0.05").train) == set(NAMES) - held_out
    assert groups_of(branch("data.validation=0.6").validation) == held_out


@pytest.mark.usefixtures("project")
def test_groups_come_too_late_for_a_model_that_has_trained_on_all_of_them(capsys):
    repositories()
    run = ["train.steps=2", "eval.samples=0", "data={sources: repos, validation: 0.2}"]
    train_here(*run)
    run += ["data.sources.0.group_by=folder"]
    with pytest.raises(UserError, match="holds a different run"):
        train_here(*run)
    branch = load_recipe("recipe.yaml", [*run, "run_dir=branch", "train={branch_from: run, steps: 4}"])
    assert prepare_corpus(branch).sources[0].validation is None
    train_here(*run, "run_dir=other", "data.validation=0")
    assert "data.sources.repos.group_by" in capsys.readouterr().err
