"""A source's `template`."""

import shutil

import fsspec
import pytest
import tokenizers
from pydantic import ValidationError

from pipeline import UserError
from pipeline.data.corpus import prepare
from pipeline.ingest import parts
from pipeline.ingest.documents import as_declared
from pipeline.listing.files import InputFile
from pipeline.recipe import Recipe, Source
from pipeline.tokenization.tokenizer import bytes_tokenizer
from tests.corpus.test_groups import table
from tests.data.corpora import START, as_zip, prepared, sentences, settings, texts_in, tokens_in, write

HEADER = "# {path}\n{text}"


def documents(files, template=HEADER, **keys):
    return texts_in(prepared({"files": files, "template": template, **keys}).train.path)


def test_the_path_is_below_the_fixed_part_so_the_corpus_can_move():
    write("repos/a/src/x.py", b"one")
    write("repos/b.zip", as_zip({"y.py": b"two", "empty.py": b""}))
    assert documents("repos/**/*") == ["# a/src/x.py\none", "# b.zip/y.py\ntwo"]
    assert documents("repos/a/**/*.py") == ["# src/x.py\none"]
    assert documents(["repos/a/src/x.py", "repos/b.zip"]) == ["# x.py\none", "# y.py\ntwo"]
    shutil.move("repos", "elsewhere")
    assert documents("elsewhere") == ["# a/src/x.py\none", "# b.zip/y.py\ntwo"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_any_column_can_be_named_and_what_it_holds_is_only_text(name):
    records = [
        {"stars": 7, "body": "f({path}, {0.__class__})", "title": "{text} \xe9"},
        {"stars": None, "body": "second", "title": None},
        {"stars": 1, "body": None, "title": "alone"},
    ]
    table(name, records)
    assert documents(name, "{{{title}}} {stars} {path}\n{body}", text_field="body") == [
        f"{{{{text}} \xe9}} 7 {name}\nf({{path}}, {{0.__class__}})",
        f"{{}}  {name}\nsecond",
    ]
    assert documents(name, "{stars}: {title}") == ["7: {text} \xe9", "1: alone"]
    for template in ("{title.__class__}{text}", "{title!r}{text}", "{title[0]} {body}"):
        with pytest.raises(UserError, match=r"there is no field 'title.*the fields are: 'stars'.*template"):
            documents(name, template, text_field="body" if "{text}" in template else "text")
    table(f"b{name}", [{"text": "code", "path": "lib/x.c"}])
    assert documents(f"b{name}") == ["# lib/x.c\ncode"]


def test_rows_that_lack_the_path_that_others_have_are_pointed_out(capsys):
    table("a.jsonl", [{"text": "one", "path": "x.c"}, {"text": "two"}])
    assert documents("a.jsonl") == ["# x.c\none", "# a.jsonl\ntwo"]
    assert "{path} is a column, which some rows" in capsys.readouterr().err


def test_each_document_of_a_file_that_is_read_in_ranges_has_the_template_once(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 2000)
    write("books/a.txt", "\n\n".join(sentences(99)).encode())
    stream = prepared({"files": "books", "template": HEADER, "split_on": "paragraph"}).train
    assert len(stream.members) > 1 and texts_in(stream.path) == [f"# a.txt\n{text}" for text in sentences(99)]


def test_a_special_token_is_one_where_the_template_spells_it_and_text_where_a_document_does(capsys):
    bytes_tokenizer().with_special_tokens(["<|file|>"]).save("tokenizer")
    write("repos/a", b"plain")
    write("repos/b<|file|>", b"x <|file|><|endoftext|> <|fi")
    source = {"files": "repos", "template": "<|file|>{path}\n{text}le|><|file|><|repo|>"}
    stream = prepared(source, tokenizer="tokenizer").train
    expected = [START, 257, *b"a\nplainle|>", 257, *b"<|repo|>"]
    expected += [START, 257, *b"b<|file|>\nx <|file|><|endoftext|> <|file|>", 257, *b"<|repo|>"]
    assert tokens_in(stream.path).tolist() == expected
    assert stream.text_bytes == sum(token < START for token in expected)
    said = capsys.readouterr().err
    assert "ordinary text in 1 document" in said and "spells <|repo|>, which the tokenizer has no token for" in said
    parsed = prepared(source, tokenizer="tokenizer", parse_special_tokens=True).train
    assert (parsed.read(0, len(parsed)) == 257).sum() == 7


@pytest.mark.parametrize(("scheme", "rstrip"), [("first", False), ("always", False), ("first", True)])
def test_a_document_that_spells_a_special_token_gets_the_same_header_from_sentencepiece(scheme, rstrip):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
    backend.train_from_iterator(["a b c </s>"], tokenizers.trainers.BpeTrainer(vocab_size=8, show_progress=False))
    backend.add_special_tokens(["</s>", tokenizers.AddedToken("<|file|>", rstrip=rstrip)])
    backend.save("tokenizer.json")
    table("a.jsonl", [{"text": "b"}, {"text": "b</s>"}])
    stream = prepared({"files": "a.jsonl", "template": "<|file|>a<|file|> {text}"}, tokenizer="tokenizer.json").train
    plain = backend.encode("</s>").ids + backend.encode("<|file|>a<|file|> b").ids
    assert stream.read(0, len(stream)).tolist() == [*plain, *plain, *map(backend.token_to_id, "</s>")]


def test_a_trained_tokenizer_learns_the_template_but_not_the_letters_of_its_special_tokens():
    for number, text in enumerate(sentences(40)):
        write(f"repos/ZZZZ/{number}", text.encode())
    source = {"files": "repos", "template": "<|FILE|>{path}\n{text}"}
    corpus = prepare(settings(source, tokenizer={"train": 350, "special_tokens": ["<|FILE|>"]}))
    vocabulary, stream = corpus.tokenizer.backend.get_vocab(), corpus.sources[0].train
    assert "ZZZZ" in vocabulary and not {"FI", "IL", "LE", "<|", "|>"} & set(vocabulary)
    first = corpus.tokenizer.pretrained.encode(f"<|endoftext|><|FILE|>ZZZZ/0\n{sentences(1)[0]}")
    assert stream.read(0, len(first)).tolist() == first


def test_the_same_text_under_two_paths_is_a_duplicate_and_never_on_both_sides():
    for repository in ("first", "second"):
        for number in range(30):
            write(f"repos/{repository}/{repository}/in/{repository}/{number}", f"x = {number}".encode())
    write("repos/second/own", b"y = 1")
    source = {"files": "repos", "template": HEADER}

    def bodies(stream):
        return sorted(text.partition("\n")[2] for text in texts_in(stream.path))

    assert len(bodies(prepared(source, dedup=True).train)) == 31
    assert bodies(prepared(source, validation=0.3).validation) == sorted(
        texts_in(prepared("repos", validation=0.3).validation.path)
    )
    assert bodies(prepared(source | {"group_by": "folder"}, validation=0.1).train) == ["y = 1"]


@pytest.mark.parametrize("template", [HEADER, None])
def test_a_short_text_that_a_listed_set_has_is_trained_on_under_no_path(template):
    table("a.jsonl", [{"text": f"x = {number}", "path": "one/long/way/down/to/a.py"} for number in range(3)])
    table("b.jsonl", [{"text": "x = 1", "path": "b.py"}])
    source = prepared({"files": "a.jsonl", "template": HEADER}, validation=[{"files": "b.jsonl", "template": template}])
    assert [text.partition("\n")[2] for text in texts_in(source.train.path)] == ["x = 0", "x = 2"]


def test_without_the_text_a_duplicate_is_one_in_all_columns():
    table("a.jsonl", [{"q": q, "a": a} for q, a in [("one", "yes"), ("two", "yes"), ("one", "no"), ("one", "yes")]])
    source = prepared({"files": "a.jsonl", "template": "{q}? {a}"}, dedup=True)
    assert texts_in(source.train.path) == ["one? yes", "two? yes", "one? no"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "{text} }"}, "lone } at character 8"),
        ({"template": "{}{text}"}, "lone {"),
        ({"template": "# {path}"}, "without {text}"),
        ({"template": ""}, "without {text}"),
        ({"template": "{title}", "text_field": "body"}, "without {text}"),
        ({"template": HEADER, "format": "chat"}, "doesn't apply to `format: chat`"),
        ({"template": HEADER, "format": "tokens"}, "doesn't apply to `format: tokens`"),
    ],
)
def test_a_template_that_has_no_meaning_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        Source(files="a", **keys)


@pytest.mark.parametrize("keys", [{"template": HEADER}, {"group_by": "folder"}])
def test_text_to_decontaminate_against_has_neither_key(keys):
    with pytest.raises(ValidationError, match=f"data.decontaminate has {next(iter(keys))}"):
        Recipe(data={"sources": "a", "decontaminate": [{"files": "b", **keys}]}, train={"steps": 1})


def test_urls_and_datasets_have_paths_too():
    files = fsspec.filesystem("memory")
    files.pipe({"/templates/repos/a/x.py": b"one", "/templates/repos/b/y.py": b"two"})
    for pattern in ("memory://templates/repos", "memory://templates/repos/{a,b}/*.py", "memory://templates/repos/**"):
        assert documents(pattern) == ["# a/x.py\none", "# b/y.py\ntwo"]
    files.rm("/templates", recursive=True)
    on_hub = InputFile(f"hf://datasets/me/code@{'0' * 40}/data/a.parquet", 1)
    assert as_declared([on_hub], Source(hub="me/code", template=HEADER))[0].relative_path == "data/a.parquet"
