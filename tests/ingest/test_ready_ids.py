"""`format: tokens`."""

import gzip
import io
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from pipeline.errors import UserError
from pipeline.ingest import parts, ready_ids
from pipeline.ingest.readers import packed_rows, tokens
from pipeline.tokenization.tokenizer import bytes_tokenizer
from tests.data.corpora import as_zip, byte_stream, jsonl, prepared, sentences, texts_in, tokens_in, write

TEXTS = sentences(200)
IDS = np.array(byte_stream(TEXTS))
ROWS = [byte_stream([text]) for text in TEXTS]
BARE = [row[1:] for row in ROWS]
PACKED = [IDS[start : start + 50].tolist() for start in range(0, len(IDS), 50)]
BATCHES = [byte_stream(TEXTS[start : start + 40]) for start in range(0, len(TEXTS), 40)]
IN_BATCHES = [ids[start : start + 150] for ids in BATCHES for start in range(0, len(ids), 150)]
LONGEST_FIRST = [[1 + number % 9] * 9 for number in range(300)] + [[5] * (8 - number // 13) for number in range(99)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tokens, "_BLOCK_IDS", 150)
    monkeypatch.setattr(ready_ids, "_BLOCK_IDS", 1000)


def npy(array) -> bytes:
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def parquet(**columns) -> bytes:
    pyarrow.parquet.write_table(pa.table(columns), out := io.BytesIO(), row_group_size=70)
    return out.getvalue()


def llmc(magic: int, version: int, dtype: str) -> bytes:
    return struct.pack("<256i", magic, version, len(IDS), *[0] * 253) + IDS.astype(dtype).tobytes()


def megatron(dtype: str, code: int) -> dict[str, bytes]:
    sizes = np.array(list(map(len, ROWS)), "<i4")
    pointers = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(ROWS), len(ROWS) + 1)
    index = header + sizes.tobytes() + pointers.tobytes() + np.arange(len(ROWS) + 1, dtype="<i8").tobytes()
    return {"a.bin": IDS.astype(dtype).tobytes(), "a.idx": index}


def taken(files: dict[str, bytes], keys: dict | None = None, **data):
    for name, content in files.items():
        write(f"ids/{name}", content)
    return prepared({"files": "ids", "format": "tokens", **(keys or {})}, **data)


LAYOUTS = {
    "nanoGPT": ({"a.bin": IDS.astype("<u2").tobytes()}, {}),
    "raw and wide": ({"a.bin.gz": gzip.compress(IDS.astype("<u4").tobytes())}, {"dtype": "uint32"}),
    "llm.c": ({"a.bin": llmc(20240520, 1, "<u2")}, {}),
    "llm.c for Llama": ({"a.bin": llmc(20240801, 7, "<u4")}, {}),
    "npy": ({"a.npy": npy(IDS.astype(">i4"))}, {}),
    "npy in rows": ({"a.npy": npy(IDS.reshape(1, -1))}, {}),
    "Megatron": (megatron("<u2", 8), {}),
    "Megatron, wide": (megatron("<i4", 4), {}),
    "Parquet": ({"a.parquet": parquet(input_ids=[*ROWS, None])}, {}),
    "JSON Lines": ({"a.jsonl": jsonl([[], *ROWS], "ids")}, {"text_field": "ids"}),
    "bare rows": ({"a.parquet": parquet(input_ids=[None, *BARE, []])}, {}),
    "rows that end with the token": ({"a.jsonl": jsonl([[*row, 256] for row in BARE], "input_ids")}, {}),
    "rows between two": ({"a.zip": as_zip({"a.parquet": parquet(input_ids=[[*row, 256] for row in ROWS])})}, {}),
    "packed rows": ({"a.parquet": parquet(input_ids=PACKED)}, {}),
    "packed, with run_clm's labels": ({"a.parquet": parquet(input_ids=PACKED, labels=PACKED)}, {}),
    "bare rows with such labels": ({"a.parquet": parquet(input_ids=BARE, labels=BARE)}, {}),
    "packed in batches": ({"a.parquet": parquet(input_ids=IN_BATCHES)}, {}),
    "packed JSON Lines": ({"a.jsonl": jsonl(PACKED, "input_ids")}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_give_the_stream_that_their_text_gives(layout):
    stream = taken(*LAYOUTS[layout]).train
    assert tokens_in(stream.path).tolist() == IDS.tolist()
    assert (stream.documents, stream.text_bytes) == (200, len("".join(TEXTS).encode()))


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"a.npy": npy([256, 257])}, {}, "the id 257, which is outside the vocabulary of 257"),
        ({"a.parquet": parquet(input_ids=[[1, -100]])}, {}, "the id -100"),
        ({"a.parquet": parquet(input_ids=[[1, None]])}, {}, "the id nan"),
        ({"a.parquet": parquet(body=TEXTS)}, {"text_field": "body"}, "holds string"),
        ({"a.jsonl": jsonl([[1.5]], "input_ids")}, {}, "not a list of ids"),
        ({"a.npy": npy([1.0])}, {}, "holds float64"),
        ({"a.npy": npy(np.ones((2, 3), int).T)}, {}, "Fortran order"),
        ({"a.npy": npy(IDS)}, {"dtype": "uint16"}, "holds int64, not uint16"),
        ({"a.npy": npy(IDS)[:-8]}, {}, "truncated"),
        ({"a.npy": npy(IDS)[:20]}, {}, "truncated"),
        ({"a.bin": llmc(20240520, 1, "<u2")[:-2]}, {}, "truncated"),
        (megatron("<u2", 8) | {"a.bin": b"\1\0"}, {}, "truncated"),
        ({"a.bin": b"\1\0\1"}, {}, "ends inside an id"),
        ({"a.bin": IDS.astype("<u4").tobytes()}, {}, "wider dtype"),
        ({"a.npz": as_zip({"a.npy": npy(IDS)})}, {}, "is a zip archive"),
        ({"a.safetensors": b'\2\0\0\0\0\0\0\0{"'}, {}, "file of tensors"),
        ({"a.txt": b"These are words, and not ids."}, {}, "is text, not ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_that_cannot_be_right_are_refused(files, keys, message):
    with pytest.raises(UserError, match=message):
        taken(files, keys)


def test_documents_of_ids_are_held_out_and_dropped_whole():
    files = {"a.npy": npy(np.concatenate([IDS, IDS]))}
    source = taken(files, validation=0.2, dedup=True, decontaminate=write("exam.txt", TEXTS[0].encode()))
    held_out = set(texts_in(source.validation.path))
    assert texts_in(source.train.path) == [text for text in TEXTS[1:] if text not in held_out]
    assert 20 < len(held_out) < 60 and source.validation.documents == 2 * len(held_out)
    sample = texts_in(taken(files, {"max_tokens": 1000}).train.path)
    assert set(sample) < set(TEXTS) and 1000 <= len(byte_stream(sample)) < 1000 + max(map(len, ROWS))


def test_padding_is_pointed_out(capsys):
    taken({"a.npy": npy(IDS)})
    assert "warning" not in capsys.readouterr().err
    taken({"a.parquet": parquet(input_ids=[row + [0] * (200 - len(row)) for row in ROWS])})
    assert "long runs of one id" in capsys.readouterr().err


def test_ids_with_no_start_token_are_taken_as_they_are_with_a_warning(capsys):
    assert tokens_in(taken({"a.npy": npy([5, 6, 7])}).train.path).tolist() == [5, 6, 7]
    assert "none of the ids is the start token" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [BARE, PACKED, IN_BATCHES], ids=["documents", "packed", "packed in batches"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_every_range_of_a_file_reads_its_rows_by_one_rule(name, rows, monkeypatch, capsys):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 300)  # Some ranges have a single row.
    monkeypatch.setattr(parts, "_PARTS_WANTED", 32)
    stream = taken({name: jsonl(rows, "input_ids") if name == "a.jsonl" else parquet(input_ids=rows)}).train
    assert len(stream.members) > 1 and tokens_in(stream.path).tolist() == IDS.tolist()
    assert "warning" not in capsys.readouterr().err


def test_rows_get_the_end_token_that_text_gets():
    tokenizer = replace(bytes_tokenizer().with_special_tokens(["</s>"]), end_token="</s>")
    tokenizer.save("tokenizer")
    rows = [[5], [256, 6, 6], [7, 7, 7, 257], [256, 8, 257], [256, 257]]
    stream = taken({"a.parquet": parquet(input_ids=rows)}, tokenizer="tokenizer").train
    assert tokens_in(stream.path).tolist() == [256, 5, 257, 256, 6, 6, 257, 256, 7, 7, 7, 257, 256, 8, 257]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_documents_that_were_cut_to_one_length_and_sorted_are_no_stream(name, monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1000)
    monkeypatch.setattr(packed_rows, "LAST_BYTES", 500)
    lines = jsonl(LONGEST_FIRST, "input_ids")
    content = {"a.jsonl": lines, "a.jsonl.gz": gzip.compress(lines), "a.parquet": parquet(input_ids=LONGEST_FIRST)}
    expected = [token for row in LONGEST_FIRST for token in (256, *row)]
    assert tokens_in(taken({name: content[name]}).train.path).tolist() == expected


def test_documents_that_were_cut_are_no_stream_because_one_spells_the_start_token():
    rows = [[1, 256, 2, 3], *[[4] * 4] * 20, [5], *[[6] * 4] * 20]
    assert taken({"a.parquet": parquet(input_ids=rows)}).train.documents == len(rows) + 1


def test_rows_in_an_archive_that_were_taken_for_a_stream_are_pointed_out(capsys):
    taken({"a.zip": as_zip({"a.parquet": parquet(input_ids=LONGEST_FIRST)})})
    said = capsys.readouterr().err
    assert "99 later rows have other lengths" in said and "no start token divides it" in said
    assert "data.tokenizer" not in said
