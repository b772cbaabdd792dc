import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from pipeline import UserError, evaluate
from tests.runs_for_tests import metrics, prose, train_here, write_masked_rows

TEXTS = ["the cat sat on the mat, and then ran", "a dog", "caf\xe9"]


def test_a_run_with_no_text_gives_the_figures_that_it_validated_with(project, command):
    write_masked_rows()
    Path("extra.jsonl").write_text("\n".join(json.dumps({"text": prose(seed, 3)}) for seed in range(5, 60)))
    sets = "eval.sets=[extra.jsonl, {files: masked.jsonl, format: tokens}]"
    train_here("train.steps=2", "model.mask_documents=true", "eval.max_tokens=200", sets)
    found, logged = json.loads(command("eval", "run", "--json")), metrics()[-1]
    for figure in ("loss", "perplexity", "bits_per_byte"):
        assert found[figure] == pytest.approx(logged[f"val_{figure}"], rel=1e-5)
    assert {name: each["loss"] for name, each in found["sets"].items()} == pytest.approx(logged["val_sources"], 1e-5)
    assert "val_loss" in command("eval", "run")

    [line] = json.loads(command("eval", "run", "--all-checkpoints", "--json"))["evaluations"]
    assert line["files"]["corpus (validation)"] == pytest.approx(found["sets"]["corpus"])
    with pytest.raises(UserError, match="--stride is for files"):
        evaluate("run", stride=4)
    Path("corpus.txt").write_text(prose(1))
    with pytest.raises(UserError, match=r"no longer give the text .*corpus.txt has changed"):
        evaluate("run")


def test_a_model_that_is_no_run_needs_text(byte_model):
    with pytest.raises(UserError, match="has no validation sets"):
        evaluate(byte_model)


def test_files_of_tokens_score_as_their_text_does(byte_model):
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    rows = [list(text.encode()) for text in TEXTS]
    np.array([token for row in rows for token in [*row, 256]], "uint32").tofile("ends.bin")
    np.save("starts.npy", [token for row in rows for token in [256, *row]])
    Path("rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": rows}), "rows.parquet")
    stream = np.load("starts.npy").tolist()
    packed = [stream[start : start + 10] for start in range(0, len(stream), 10)]
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": packed}), "packed.parquet", row_group_size=2)
    expected = asdict(evaluate(byte_model, "texts.jsonl"))
    for file, options in {
        "ends.bin": {"dtype": "uint32"},
        "starts.npy": {},
        **{name: {"format": "tokens"} for name in ("rows.jsonl", "rows.parquet", "packed.parquet")},
    }.items():
        assert asdict(evaluate(byte_model, file, **options)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 300]}, "id 300, which is outside the vocabulary of 257. Check --dtype"),
        ({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, "tokens without labels"),
    ],
)
def test_ids_that_would_give_a_wrong_figure_are_refused(byte_model, row, message):
    Path("rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=message):
        evaluate(byte_model, "rows.jsonl", format="tokens")
