"""No validation document has half of its five-word runs in one training document."""

import json
import random
import shutil
from pathlib import Path

import pytest

from pipeline import UserError, load_recipe
from pipeline.corpus import text_chunks
from pipeline.data.corpus import prepare
from pipeline.data.scoring import Scoring
from pipeline.runs.lineage import prepare_corpus
from tests.data.corpora import jsonl, near_copies, prepared, sentences, settings, stream_text, texts_in, write
from tests.runs_for_tests import train_here

pytestmark = pytest.mark.usefixtures("project")

PAGES, OTHERS = sentences(60, words=80), sentences(200, seed=1, words=40)
BRIEFLY = "train.steps=2", "eval.samples=0"


def edition(text, number):
    """With a word changed here and there."""
    return " ".join(f"v{number}" if place % 25 == number % 25 else word for place, word in enumerate(text.split()))


def corpus_of(*overrides):
    return prepare_corpus(load_recipe("recipe.yaml", overrides))


def sides(corpus):
    held_out = [text for each in corpus.sets for text in stream_text(each.stream)]
    return held_out, [text for rounds in corpus.trained.values() for text in stream_text(rounds.stream)]


@pytest.mark.parametrize("editions", [6, 26])
@pytest.mark.parametrize("dedup", [False, True])
def test_no_edition_of_a_held_out_page_is_trained_on_and_no_other_page_is_lost(editions, dedup, capsys, monkeypatch):
    if dedup:  # As for large sets, which DuckDB sorts.
        monkeypatch.setattr("pipeline.corpus.held_out_index._POSTINGS_IN_A_FILE", 100)
        monkeypatch.setattr("pipeline.corpus.database._BATCH_ROWS", 100)
    pages = [edition(page, number) for number in range(editions) for page in PAGES]
    held_out, trained = sides(prepare(settings(write("a.jsonl", jsonl(pages)), validation=0.02, dedup=dedup)))
    assert len(held_out) >= 4 and not near_copies(held_out, trained)
    assert len(trained) >= editions * (len(PAGES) - len(held_out))
    assert f"Held-out documents that had a copy or a near-copy there: {len(held_out)}." in capsys.readouterr().err


@pytest.mark.parametrize(
    "copy",
    [
        str.upper,
        lambda text: text + "\n",
        lambda text: text.replace(" ", ",\n  "),
        lambda text: text.replace(" ", " \u2014\xa0"),
        lambda text: text[: int(0.6 * len(text))] + " " + OTHERS[0],
        lambda text: ". ".join(reversed([" ".join(text.split()[at : at + 14]) for at in range(0, 81, 14)])),
    ],
)
@pytest.mark.parametrize("original", [PAGES[0], "Only five words are here"])
def test_a_copy_is_found_whatever_its_case_spacing_or_punctuation(copy, original):
    texts = [*OTHERS[1:9], copy(original)]
    source = prepared(write("a.jsonl", jsonl(texts)), validation=[write("held.txt", original.encode())])
    assert texts_in(source.train.path) == (texts[:-1] if near_copies([original], texts) else texts)


def test_less_than_half_of_a_document_may_be_shared_but_no_short_one_whole():
    texts = [PAGES[0][: int(0.4 * len(PAGES[0]))], "Good morning, all.", "good morning all", "Good morning, Al."]
    held_out = write("held.jsonl", jsonl([PAGES[0], "Good morning all!"]))
    assert texts_in(prepared(write("a.jsonl", jsonl(texts)), validation=[held_out]).train.path) == texts[::3]


@pytest.mark.parametrize("chunk_tokens", [2**17, 2**13])
def test_a_large_file_loses_only_the_passages_that_are_held_out(chunk_tokens, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_TOKENS", chunk_tokens)
    book = "\n".join(OTHERS)
    source = prepared(write("book.txt", book.encode()), validation=[write("held.jsonl", jsonl(OTHERS[10::7]))])
    trained = texts_in(source.train.path)
    assert not near_copies(OTHERS[10::7], trained) and all(part in book for part in trained)
    assert sum(text in "".join(trained) for text in OTHERS) >= len(OTHERS) - len(OTHERS[10::7]) - 4


def test_a_part_of_a_long_held_out_document_is_not_trained_on():
    held_out = write("held.txt", " ".join(PAGES[:20]).encode())
    texts = [*PAGES[20:], " ".join([*OTHERS[:20], PAGES[3], PAGES[4], *OTHERS[20:40]])]
    trained = texts_in(prepared(write("a.jsonl", jsonl(texts)), validation=[held_out]).train.path)
    assert trained[:40] == PAGES[20:] and not near_copies(PAGES[3:5], trained) and OTHERS[25] in trained[-1]


def turns(*said, system=None, **keys):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text, **keys} for n, text in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}, *messages] if system else messages}


SAID = [" ".join(page.split()[:11]) for page in PAGES]


@pytest.mark.parametrize(
    "copy",
    [
        turns(*SAID[:4], system=PAGES[9], name="Ann"),
        turns(*SAID[:4], system=PAGES[10]),
        turns(*SAID[:4]),
        turns(*SAID[:3], PAGES[11], system=PAGES[10]),
        "\n".join(SAID[:4]),
        "User: {}\nAssistant: {}\nUser: {}\nAssistant: {}".format(*SAID),
    ],
    ids=["a name", "another system prompt", "none", "another last turn", "plain text", "with speakers"],
)
def test_a_held_out_conversation_is_found_in_any_form(copy):
    rows = [turns(*SAID[20:22]), *([] if isinstance(copy, str) else [copy])]
    sources = [{"files": write("chats.jsonl", "\n".join(map(json.dumps, rows)).encode()), "format": "chat"}]
    sources.append(write("texts.jsonl", jsonl([OTHERS[0], *([copy] if isinstance(copy, str) else [])])))
    held_out = {"files": write("held.jsonl", json.dumps(turns(*SAID[:4], system=PAGES[9])).encode()), "format": "chat"}
    corpus = prepare(settings(sources, validation=[held_out], chat_template="chatml", block_size=2048))
    assert [rounds.stream.documents for rounds in corpus.trained.values()] == [1, 1]


def test_conversations_that_share_only_a_system_prompt_are_not_copies():
    def source(name, *rows):
        return {"files": write(name, "\n".join(map(json.dumps, rows)).encode()), "format": "chat"}

    other, same_question = turns(SAID[1], "Yes", system=PAGES[9]), turns(SAID[0], "Yes", system=PAGES[10])
    held_out = source("held.jsonl", turns(SAID[2], SAID[3]), turns(SAID[0], "Yes", system=PAGES[9]))
    options = {"validation": [held_out], "chat_template": "chatml", "block_size": 2048}
    stream = prepared(source("a.jsonl", other, same_question), **options).train
    assert stream.documents == 1 and SAID[1].encode() in bytes(t for t in stream.read(0, len(stream)) if t < 256)


@pytest.mark.parametrize("count", [20, 10_000])
def test_distinct_documents_from_one_template_keep_their_validation_set_and_their_training_text(count):
    chance, share = random.Random(0), 0.005 if count > 20 else 0.25
    names = [f"name{number}" for number in range(1000)]
    texts = [
        f"Dear {chance.choice(names)}, {PAGES[0]} your order is {number}. {PAGES[1]} It costs {chance.randrange(500)}."
        for number in range(count)
    ]
    source = prepared(write("a.jsonl", jsonl(texts)), validation=share)
    assert source.validation.documents > count * share / 2
    assert source.train.documents > 0.995 * (count - source.validation.documents)


def test_a_page_that_has_a_hundred_exact_copies_does_not_become_boilerplate():
    texts = [*[PAGES[0]] * 100, edition(PAGES[0], 1), *OTHERS]
    assert (
        texts_in(prepared(write("a.jsonl", jsonl(texts)), validation=[write("b.txt", PAGES[0].encode())]).train.path)
        == OTHERS
    )


@pytest.mark.parametrize("stretch_tokens", [2**12, 2**20])
def test_many_equal_near_copies_count_as_one_document(stretch_tokens, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_TOKENS", 2**12)
    monkeypatch.setattr("pipeline.corpus.screening._STRETCH_TOKENS", stretch_tokens)
    others = sentences(1000, seed=1, words=40)
    texts = [text for start in range(0, 1000, 10) for text in (PAGES[0] + " Share this", *others[start : start + 10])]
    source = prepared(write("a.jsonl", jsonl(texts)), validation=[write("b.txt", PAGES[0].encode())])
    assert texts_in(source.train.path) == others


def test_held_out_documents_that_are_all_boilerplate_are_counted(capsys):
    texts = [*(f"{PAGES[0]} Copyright {year}" for year in range(1900, 2000)), *OTHERS]
    prepared(write("a.jsonl", jsonl(texts)), validation=[write("b.jsonl", jsonl(PAGES[:5]))])
    assert "nearly all boilerplate, such as a licence or a template: 1." in capsys.readouterr().err


def test_arms_that_differ_in_a_filter_a_weight_or_a_seed_score_the_same_tokens_with_the_same_tokenizer():
    (
        write("a.jsonl", jsonl(OTHERS + OTHERS[:100] + PAGES)),
        write("b.jsonl", jsonl([edition(page, 1) for page in PAGES])),
    )
    write("exam.jsonl", jsonl(OTHERS[:150]))

    def scored(*overrides):
        common = "data={sources: [a.jsonl, b.jsonl], validation: 0.1, tokenizer: {train: 300}}"
        recipe = load_recipe("recipe.yaml", [common, *overrides])
        corpus = prepare_corpus(recipe)
        return (
            corpus.tokenizer.digest,
            Scoring.of(corpus, recipe.eval, 16).fingerprints,
            corpus.trained["a"].size_tokens,
        )

    arms = (
        "data.dedup=true",
        "data.decontaminate=[exam.jsonl]",
        "data.sources.1.weight=0",
        "seed=1",
        "data.packing=documents",
    )
    assert [scored(arm, f"data.cache_dir=cache{n}") for n, arm in enumerate(arms)] == [scored()] * len(arms)


@pytest.mark.parametrize("held_out_by", ["position", "hash", "a file that training has a copy of", "conversation"])
def test_a_tokenizer_that_we_train_never_sees_held_out_text(held_out_by):
    secret, options = "zq zq zqzq " * 9, {"validation": 0.1}
    if held_out_by == "position":
        source = write("a.txt", (" ".join(OTHERS) + " " + secret * 20).encode())
    elif held_out_by == "hash":
        held_out = texts_in(
            prepared(write("many.jsonl", jsonl([f"{secret}{n}" for n in range(200)])), **options).validation.path
        )
        source = write("a.jsonl", jsonl(OTHERS + held_out))
    elif held_out_by == "conversation":
        rows = [turns(*OTHERS[n : n + 2]) for n in range(0, 40, 2)] + [turns("?", secret)] * 2
        source = {"files": write("a.jsonl", "\n".join(map(json.dumps, rows)).encode()), "format": "chat"}
        options["chat_template"] = "chatml"
    else:
        source, options = (
            write("a.jsonl", jsonl([*OTHERS, secret + "\n"])),
            {"validation": [write("b.txt", secret.encode())]},
        )
    options["tokenizer"] = {"train": 700}
    assert len(prepare(settings(source, **options)).tokenizer.encode("zq")) == 2
    assert len(prepare(settings(source, **options | {"validation": 0})).tokenizer.encode("zq")) == 1


@pytest.mark.parametrize("start", ["train.branch_from=child", "model.init_from=child", "model.init_from=child/model"])
def test_a_near_copy_of_what_any_ancestor_trained_on_leaves_the_validation_set(start, capsys):
    write("first.jsonl", jsonl(PAGES[:5])), write("second.jsonl", jsonl(PAGES[5:10]))
    write("held.jsonl", jsonl([edition(page, 1).upper() for page in PAGES[:20]]))
    train_here(*BRIEFLY, "run_dir=parent", "data={sources: first.jsonl, validation: 0}")
    train_here(*BRIEFLY, "run_dir=child", "data={sources: second.jsonl, validation: 0}", "model.init_from=parent")
    Path("first.jsonl").unlink()
    held_out, _ = sides(corpus_of(start, "data.validation=[held.jsonl]"))
    assert [text.strip() for text in held_out] == [edition(page, 1).upper() for page in PAGES[10:20]]
    assert "held: left out of validation, since an earlier run trained on it: 10 documents" in capsys.readouterr().err


def test_a_model_from_the_hub_is_validated_on_what_it_held_out_or_refused(monkeypatch):
    write("a.jsonl", jsonl(OTHERS)), write("b.jsonl", jsonl(PAGES))
    train_here(*BRIEFLY, "run_dir=parent", "data={sources: a.jsonl, validation: 0.1}")
    its_own, _ = sides(corpus_of("run_dir=parent", "data={sources: a.jsonl, validation: 0.1}"))
    commit, repository = "0" * 40, Path("hub/models--someone--model")
    shutil.copytree("parent/model", repository / "snapshots" / commit), write(repository / "refs/main", commit.encode())
    shutil.rmtree("cache"), shutil.rmtree("parent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    common = "model.init_from=someone/model", "data.tokenizer=bytes"
    assert sides(corpus_of(*common, "data={sources: a.jsonl, validation: 0.4}"))[0] == its_own
    with pytest.raises(UserError, match=r"tokens of a, which an earlier run trained on.*validation set b"):
        corpus_of(*common, "data={sources: b.jsonl, validation: 0.4}")


def test_a_set_that_a_stopped_run_gains_gives_way_to_the_text_that_it_trains_on():
    write("a.jsonl", jsonl(PAGES[:30])), write("later.jsonl", jsonl([edition(page, 2) for page in PAGES[20:40]]))
    common = "data={sources: a.jsonl, validation: 0}", "train.steps=4", "eval.samples=0"
    train_here(*common, "train.stop_at_step=2")
    for _ in range(2):  # the second time without the cache
        assert train_here(*common, "eval.sets=later.jsonl", "train.stop_at_step=3").step == 3
        held_out, trained = sides(corpus_of(*common, "eval.sets=later.jsonl"))
        assert (len(held_out), len(trained)) == (10, 30)
        shutil.rmtree("cache")
