import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from pipeline import UserError, generate, load_recipe
from pipeline.data.loader import Loader
from pipeline.data.token_cutter import TokenCutter
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.sampler import Sampler
from pipeline.runtime.processes import Processes
from pipeline.tokenization.tokenizer import load_tokenizer, train_tokenizer
from pipeline.training.replay import read_step
from pipeline.training.worst_blocks import worst_blocks
from tests.data.corpora import jsonl, sentences, write
from tests.runs_for_tests import metrics, train_here, write_masked_rows

pytestmark = pytest.mark.usefixtures("project")

TEXTS = [text.replace("\xe9", "y") for words in (2, 6, 40) for text in sentences(30, words, words)]
END, NO_LABEL = "<|endoftext|>", -100
PARTS = re.compile(r"<\|fim_prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_middle\|>(.*)")
NEVER = 1e-12
"""A share that adds the markers, and is never drawn."""


def sampler_of(share, overrides=None, **source):
    source = {"files": write("code.jsonl", jsonl(TEXTS)), "fim": share} | source
    settings = {"data": {"sources": [source], "validation": 0, "block_size": 64}, "train.batch_tokens": 512}
    recipe = load_recipe("recipe.yaml", settings | {"train.steps": 99} | (overrides or {}))
    return Sampler(recipe, prepare_corpus(recipe))


def rows(sampler, first, last, micro_batch_size=8, processes=None):
    """Each as its inputs, labels and positions."""
    size = sampler.timeline.stage_at(first).block_size
    loader = Loader(size, micro_batch_size, processes or Processes(), torch.device("cpu"))
    batches = [batch for step in sampler.batches(loader, first, last) for batch in step]
    found = [row for batch in batches for row in zip(*(tensor.tolist() for tensor in batch[:3]), strict=True)]
    return [row for row in found if set(row[1]) != {NO_LABEL}]


def texts(sampler, first, last):
    """Of the tokens that are read or predicted."""
    decode = sampler.corpus.tokenizer.decode
    blocks = rows(sampler, first, last)
    return [decode(token for token in [*inputs, labels[-1]] if token != NO_LABEL) for inputs, labels, _ in blocks]


def restored(document):
    parts = PARTS.fullmatch(document)
    return parts[1] + parts[3] + parts[2] if parts else document


@pytest.mark.parametrize("tokenizer", ["bytes", {"train": 400}])
@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_a_block_is_the_one_without_fim_with_each_middle_moved_to_its_end(packing, tokenizer):
    overrides = {"data.packing": packing, "data.tokenizer": tokenizer, "model.mask_documents": True}
    sampler, plain = sampler_of(0.5, overrides), sampler_of(NEVER, overrides)
    for block, original in zip(texts(sampler, 1, 20), texts(plain, 1, 20), strict=True):
        assert "<|fim_" not in block.split(END)[-1], "a middle has no end"
        found, wanted = [restored(each) for each in block.split(END) if each], list(filter(None, original.split(END)))
        whole = max(0, len(found) - 2)  # A document that the block's end cuts short can leave a little room.
        assert found[:whole] == wanted[:whole]
        assert all(full.startswith(part) for part, full in zip(found[whole:], wanted[whole:], strict=False))

    start = sampler.corpus.tokenizer.start_id
    for inputs, labels, positions in rows(sampler, 1, 20):
        for at, following in enumerate(inputs[1:]):
            assert labels[at] == following or (inputs[at], following, labels[at]) == (start, start, NO_LABEL)
            assert (
                positions[at + 1] == positions[at] + 1
                if following != start
                else inputs[at] == start or not positions[at + 1]
            )


def test_its_share_of_documents_is_rearranged_with_other_cuts_in_each_epoch():
    long = {"data.block_size": 512, "data.packing": "documents"}
    documents = [each for block in texts(sampler_of(0.3, long), 1, 99) for each in block.split(END) if each]
    assert sum("<|fim_" in each for each in documents) / len(documents) == pytest.approx(0.3, abs=0.04)
    readings = [each for each in documents if restored(each) == TEXTS[40]]
    assert len({each for each in readings if each != TEXTS[40]}) > 1 and TEXTS[40] in readings


def test_a_step_is_the_same_in_any_micro_batches_and_processes_and_from_any_first_step():
    expected = rows(sampler_of(0.5), 1, 3)[16:]
    shared = [row for rank in range(3) for row in rows(sampler_of(0.5), 3, 3, 2, Processes(rank=rank, count=3))]
    assert sorted(shared) == sorted(expected)


def test_code_llamas_documents_get_its_markers_and_its_end_of_a_middle():
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").spec)
    backend.add_special_tokens(["<s>", "</s>", "\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", "\u2581<EOT>"])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained("llama")
    sampler = sampler_of(1, {"data.tokenizer": "llama", "data.block_size": 512})
    documents = [each for block in texts(sampler, 1, 5) for each in block.split("<s>")[1:-2]]
    parts = [re.fullmatch("\u2581<PRE>(.*)\u2581<SUF>(.*)\u2581<MID>(.*)\u2581<EOT>", each) for each in documents]
    assert parts and {each[1] + each[3] + each[2] for each in parts} <= set(TEXTS)


def test_rows_of_ids_that_begin_with_no_start_token_are_rearranged_too():
    lines = (json.dumps({"input_ids": list(text.encode()), "labels": [-100, *text.encode()[1:]]}) for text in TEXTS)
    Path("ids.jsonl").write_text("\n".join(lines))
    blocks = texts(sampler_of(1, files="ids.jsonl", format="tokens"), 1, 5)
    documents = [restored(each) for block in blocks for each in block.split(END) if PARTS.fullmatch(each)]
    assert len(documents) >= len(blocks) and all(any(each in text for text in TEXTS) for each in documents)


def test_a_cut_may_fall_at_any_character_and_gives_the_tokens_of_the_text_on_each_side():
    code = "if caf\xe9:\n    return\n    return\nelse:\n     x\n"
    tokenizer = train_tokenizer([code] * 9, 300)
    ids, cutter = tokenizer.encode(code), TokenCutter(tokenizer)
    cuts = [cutter.cut(ids, place / 16) for place in range(16 * (len(ids) + 1))]
    halves = {tuple(map(tokenizer.decode, cut)): cut for cut in cuts}
    assert set(halves) == {(code[:at], code[at:]) for at in range(len(code) + 1)}
    for at in (code.index("    return"), code.index("return")):  # before an indentation, and after it
        assert halves[code[:at], code[at:]] == (tokenizer.encode(code[:at]), tokenizer.encode(code[at:]))


def test_a_model_is_continued_with_fim_and_its_run_keeps_to_its_share():
    train_here("train.steps=1", "run_dir=plain", "eval.samples=0")
    with pytest.raises(UserError, match=r"fim needs markers.*model\.init_from=.*plain and data\.tokenizer=null"):
        train_here("train.branch_from=plain", "data.sources.0.fim=0.5")
    continued = "model.init_from=plain", "data.tokenizer=null", "train.steps=3", "eval.samples=0"
    train_here(*continued, "data.sources.0.fim=1", "train.stop_at_step=2")
    assert generate("run", "the", suffix="cat", max_new_tokens=1).token_ids
    with pytest.raises(UserError, match=r"data.fim was \[1.0\] and is now not set"):
        train_here(*continued)
    train_here(*continued, "data.sources.0.fim=1")

    blocks, _ = worst_blocks(Path("run"), 3, count=8)
    assert sum(block.loss for block in blocks) / 8 == pytest.approx(metrics()[-1]["loss"], abs=1e-4)
    assert {block.text for block in blocks} == {block["text"] for block in read_step(Path("run"), 3)}
    assert all(PARTS.search(block.text) for block in blocks)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sources={files: corpus.txt, format: chat, fim: 0.5}"], "take its conversations apart"),
        (["data.sources={files: masked.jsonl, format: tokens, fim: 0.5}"], "tokens without labels"),
        (["eval.sets={files: masked.jsonl, fim: 0.5}"], "eval.sets has fim"),
        (["data.sources.0.fim=0.5", "data.block_size=4"], "needs blocks of 8"),
    ],
)
def test_fim_is_refused_where_it_cannot_work(overrides, message):
    write_masked_rows()
    with pytest.raises(UserError, match=message):
        prepare_corpus(load_recipe("recipe.yaml", ["data.validation=0", *overrides]))
