"""Every token gets its turn: stages and branches share one cursor, and rearrange only what is unread."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from pipeline import UserError, load_recipe
from pipeline.data.loader import Loader
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.sampler import Sampler
from pipeline.runtime.processes import Processes
from pipeline.store import ranges
from pipeline.training.replay import read_step, replay
from tests.data.corpora import START, byte_stream, documents_in, jsonl, sentences, write
from tests.runs_for_tests import curve, metrics, train_here

pytestmark = pytest.mark.usefixtures("project")

TEXTS = sentences(120)
SMALL = "model={n_layer: 1, n_embd: 8, n_positions: 64}", "eval.samples=0", "data={sources: texts, validation: 0}"


@pytest.fixture(autouse=True)
def texts(project):
    write("texts/a.jsonl", jsonl(TEXTS))


def sampler_of(overrides):
    recipe = load_recipe("recipe.yaml", {"data.sources": "texts", "data.validation": 0} | overrides)
    return Sampler(recipe, prepare_corpus(recipe))


def positions(sampler, steps):
    """Those of the source's segments that were inputs, in order."""
    for step in steps:
        size = sampler.timeline.stage_at(step).block_size
        for _, tokens, offset in sampler.blocks(step):
            read = tokens.pieces.origins(ranges.between(offset, min(len(tokens), offset + size)))
            yield from (position for start, stop in read.tolist() for position in range(start, stop))


def rows(sampler, step):
    loader = Loader(sampler.timeline.stage_at(step).block_size, 1, Processes(), torch.device("cpu"))
    return next(sampler.batches(loader, step, step))


@pytest.mark.parametrize("packing", ["stream", "documents"])
@pytest.mark.parametrize("sizes", [(16, 64, 32), (16, 16, 48), (96, 24, 192)])
def test_an_epoch_reads_every_token_once_however_the_blocks_change(packing, sizes):
    stages = [{"name": f"s{n}", "steps": 15, "batch_tokens": 192, "block_size": size} for n, size in enumerate(sizes)]
    stages[-1]["steps"] = 60
    sampler, seen = sampler_of({"data.packing": packing, "stages": stages}), set()
    for position in positions(sampler, range(1, 91)):
        if position in seen:
            break
        seen.add(position)
    assert len(seen) >= 0.99 * len(byte_stream(TEXTS))


def test_a_later_stage_changes_no_earlier_batch_and_hides_no_text():
    first = {"name": "short", "steps": 200, "batch_tokens": 64}
    alone = sampler_of({"stages": [first]})
    with_long = sampler_of({"stages": [first, {"name": "long", "steps": 1, "batch_tokens": 4096, "block_size": 4096}]})
    read = list(positions(with_long, range(1, 201)))
    assert read == list(positions(alone, range(1, 201))) and len(set(read)) >= len(byte_stream(TEXTS)) - 17


def test_whole_stretches_come_first_and_where_remnants_meet_a_document_begins_and_nothing_is_predicted():
    stages = [{"name": "a", "steps": 30}, {"name": "b", "steps": 35, "block_size": 64}]
    sampler, whole = sampler_of({"stages": stages, "model.mask_documents": True}), "".join(map(chr, byte_stream(TEXTS)))
    parts = [part for step in range(31, 66) for row in rows(sampler, step) for part in documents_in(row)]
    is_cut = [labels[-1] == -100 for _, labels in parts]
    assert sum(is_cut) > 20 and not any(is_cut[:15])
    for inputs, labels in parts:
        text = inputs[inputs[0] == START :] + [label for label in labels[-1:] if label not in (-100, START)]
        assert "".join(map(chr, text)) in whole and labels[:-1] == inputs[1:]


def test_each_stage_packs_for_its_own_blocks():
    stages = [{"name": "a", "steps": 1, "block_size": 32}, {"name": "b", "steps": 70, "block_size": 128}]
    sampler = sampler_of(
        {"stages": stages, "data.packing": "documents", "data.block_size": 32, "model.mask_documents": True}
    )
    read = [inputs for step in range(2, 72) for row in rows(sampler, step) for inputs, _ in documents_in(row)]
    assert sum(byte_stream([text]) in read for text in TEXTS) > 70
    assert sum(set(inputs) != {START} and inputs not in [byte_stream([text]) for text in TEXTS] for inputs in read) <= 8


def test_packing_what_is_left_of_a_document_teaches_no_end_where_it_has_none():
    stages = [{"name": "a", "steps": 30}, {"name": "b", "steps": 35, "block_size": 64}]
    sampler = sampler_of({"stages": stages, "data.packing": "documents", "model.mask_documents": True})
    parts = [part for step in range(31, 66) for row in rows(sampler, step) for part in documents_in(row)]
    texts = [(bytes(inputs[inputs[0] == START :]), labels[-1]) for inputs, labels in parts if inputs[-1] != START]
    endings = [text for text, last_label in texts if last_label == START]
    assert endings and all(any(text.encode().endswith(ending) for text in TEXTS) for ending in endings)
    assert sum(last_label == -100 for _, last_label in texts) > 10


def test_a_chat_stage_may_have_longer_conversations_than_the_first_stage_could(capsys):
    chats = [{"prompt": f"{number}?", "completion": "so " * (2 + number)} for number in range(22)]
    write("chats.jsonl", "\n".join(map(json.dumps, chats)).encode())
    data = "data={sources: [corpus.txt, {files: chats.jsonl, format: chat}], chat_template: chatml, validation: 0.1}"
    first = "{name: text, steps: 2, weights: {corpus: 1}}"
    stages = f"stages=[{first}, {{name: some, steps: 2, block_size: 64, weights: {{chats: 1}}}}]"
    longer = "stages.2={name: chat, steps: 20, block_size: 128}"
    with pytest.raises(UserError, match=r"chats\.jsonl, line 13: not even its first answer ends within a block of 64"):
        train_here(data, stages, "eval.samples=0")
    train_here(data, stages, longer, "eval.samples=0")
    assert "8 conversations of chats are longer than this stage's blocks of 64" in capsys.readouterr().err
    asked = Counter(
        n
        for step in range(3, 25)
        for block in read_step(Path("run"), step)
        for n in re.findall(r"(\d+)\?", block["text"])
    )
    assert (
        set(asked) == set(map(str, range(20)))
        and metrics()[-1]["val_sources"]["chats"] < metrics()[1]["val_sources"]["chats"]
    )


def read_by(run, steps):
    return list(positions(replay(Path(run), steps[0]).sampler, steps))


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "data.block_size=64",
        "data.packing=documents",
        "eval.tasks=quiz.jsonl",
        "data.dedup=true",
        "data.validation=0.1",
    ],
)
def test_a_branch_reads_only_what_is_unread_and_resumes_without_its_parent(change):
    write("quiz.jsonl", json.dumps({"context": TEXTS[5], "choices": [" Ur", " Ys"], "answer": 0}).encode())
    common = *SMALL, "train.batch_tokens=512", "data.validation=0.05"
    train_here(*common, "run_dir=parent", "train.steps=8")
    branch = *common, "train.branch_from=parent", "train.steps=14", change
    train_here(*branch, "run_dir=unbroken")
    read = read_by("parent", range(1, 9)) + read_by("unbroken", range(9, 15))
    assert len(set(read)) == len(read) > 0.85 * 14 * 512
    train_here(*branch, "train.stop_at_step=11")
    shutil.rmtree("parent")
    train_here(*branch)
    assert curve() == curve("unbroken")


def test_a_branch_with_another_seed_reads_the_very_blocks_that_its_parent_has_left():
    train_here(*SMALL, "run_dir=parent", "train.steps=8")
    train_here(*SMALL, "train.branch_from=parent", "train.steps=12", "seed=1")
    offsets = [
        block["offset"]
        for run, step in (("parent", 8), ("run", 9), ("run", 12))
        for block in read_step(Path(run), step)
    ]
    assert {offset % 16 for offset in offsets} == {0} and len(set(offsets)) == 24


def test_a_branch_with_another_seed_differs_and_outlives_the_cache():
    train_here(*SMALL, "run_dir=parent", "train.steps=8")
    branch = *SMALL, "train.branch_from=parent", "train.steps=12"
    train_here(*branch, "run_dir=same"), train_here(*branch, "run_dir=unbroken", "seed=1")
    train_here(*branch, "seed=1", "train.stop_at_step=10")
    shutil.rmtree("cache"), shutil.rmtree("parent")
    train_here(*branch, "seed=1")
    assert curve() == curve("unbroken") != curve("same")


def test_a_branch_whose_source_has_gained_and_lost_files_goes_on_with_what_is_unread(capsys):
    write("texts/b.jsonl", jsonl(withdrawn := sentences(30, seed=2)))
    train_here(*SMALL, "run_dir=parent", "train={steps: 10, batch_tokens: 512}")
    before = {block["text"] for step in range(1, 11) for block in read_step(Path("parent"), step)}
    Path("texts/b.jsonl").unlink(), write("texts/0.jsonl", jsonl(sentences(30, seed=1)))
    train_here(*SMALL, "train={steps: 22, batch_tokens: 512, branch_from: parent}")
    assert "texts has other text than in the earlier run, and goes on" in capsys.readouterr().err
    after = "\n".join(block["text"] for step in range(11, 23) for block in read_step(Path("run"), step))
    assert not any(
        text[3:13] in after for text in before if "<|" not in text and sum(text[3:13] in each for each in TEXTS) == 1
    )
    assert sum(text[:12] in after for text in withdrawn) == 0


def openings_read(run, steps, texts):
    """How often the first words of each of these documents were."""
    read = [block["text"] for step in steps for block in read_step(Path(run), step)]
    return Counter(text for text in texts for block in read if f">{text[:6]}" in block[:-1])


def test_branches_that_rename_a_source_or_go_back_to_its_old_files_read_nothing_again():
    write("added.jsonl", jsonl(sentences(125)[120:]))
    common, read = (*SMALL, "train.batch_tokens=512"), Counter()
    sources = {"a": "texts", "b": "{files: [added.jsonl, texts]}", "c": "texts"}
    for number, (run, source) in enumerate(sources.items()):
        parent = [f"train.branch_from={'abc'[number - 1]}"] if number else []
        train_here(*common, *parent, f"run_dir={run}", f"data.sources=[{source}]", f"train.steps={5 * number + 5}")
        read += openings_read(run, range(5 * number + 1, 5 * number + 6), TEXTS)
    assert set(read.values()) == {1} and len(read) > 40


OVERLAPPING = "data={sources: [good.jsonl, texts], dedup: true}", "train.steps=null"


def test_duplicates_in_a_branch_yield_to_what_its_parent_has_read():
    write("good.jsonl", jsonl(sentences(30, seed=1) + TEXTS[:60]))
    stages = (
        "stages=[{name: main, steps: 3, weights: {texts: 1}}, {name: last, steps: 3, weights: {good: 1, texts: 1}}]"
    )
    train_here(*SMALL, *OVERLAPPING, stages, "run_dir=parent")
    train_here(*SMALL, *OVERLAPPING, stages, "train.branch_from=parent:main")
    assert curve(keys=["loss"]) == curve("parent", ["loss"])


def test_a_source_that_leaves_the_stages_to_come_displaces_nothing():
    write("good.jsonl", jsonl(sentences(30, seed=1) + TEXTS[:60]))
    first = "{name: main, steps: 3, weights: {corpus: 1}}"
    common = *SMALL, *OVERLAPPING, "data.sources=[corpus.txt, good.jsonl, texts]"
    both, one = (
        f"stages=[{first}, {{name: last, steps: 3, weights: {weights}}}]"
        for weights in ("{good: 1, texts: 1}", "{texts: 1}")
    )
    train_here(*common, one, "run_dir=unbroken")
    train_here(*common, both, "train.stop_at_step=2")
    train_here(*common, one, "train.stop_at_step=4")
    shutil.rmtree("cache")
    train_here(*common, one)
    assert curve() == curve("unbroken")


def test_a_stage_with_longer_blocks_that_is_added_later_changes_no_validation_set():
    chats = [{"prompt": f"{number}?", "completion": "ab " * (1 + number % 20)} for number in range(100)]
    write("chats.jsonl", "\n".join(map(json.dumps, chats)).encode())
    data = "data={sources: {files: chats.jsonl, format: chat}, chat_template: chatml, validation: 0.2, block_size: 64}"
    common = *SMALL, data, "data.skip_bad_rows=true", "model.n_positions=128", "stages=[{name: main, steps: 2}]"
    train_here(*common)
    train_here(*common, "stages.1={name: long, steps: 2, block_size: 128, lr: [0.1, 0]}")
    fingerprints = [line["val_fingerprint"] for line in metrics() if "val_fingerprint" in line]
    assert len(fingerprints) > 1 and len(set(fingerprints)) == 1
    train_here(*common, "stages.1={name: long, steps: 2, block_size: 128}", "run_dir=all")
    assert metrics("all")[-1]["val_fingerprint"] not in fingerprints


@pytest.mark.parametrize("files", ["[texts, withdrawn]", "'{texts,withdrawn}'"])
def test_a_branch_with_one_path_missing_is_refused_and_with_all_missing_says_so(files, capsys):
    write("withdrawn/b.jsonl", jsonl(sentences(30, seed=2)))
    both = *SMALL, f"data.sources=[{{name: texts, files: {files}}}]"
    train_here(*both, "run_dir=parent", "train.steps=2")
    shutil.rmtree("withdrawn")
    with pytest.raises(UserError, match="No file matches withdrawn"):
        train_here(*both, "train={steps: 4, branch_from: parent}")
    shutil.rmtree("texts")
    assert train_here(*both, "train={steps: 4, branch_from: parent}").state == "finished"
    assert "texts: No file matches texts" in capsys.readouterr().err
