"""Preparing one source: what identifies the result, and the steps that lead to it."""

import errno
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from pipeline.console import say, size
from pipeline.data import store
from pipeline.errors import RunFailed, UserError
from pipeline.ingest.cache import READING, Cache, Prepared, discard, exists, key_of, publish
from pipeline.ingest.coverage import Coverage
from pipeline.ingest.documents import read_head, read_utf8, screen
from pipeline.ingest.files import ARCHIVES, InputFile
from pipeline.ingest.inputs import Input
from pipeline.ingest.preparation.assembly import assemble, count_held_out_copies, select
from pipeline.ingest.preparation.batches import Task
from pipeline.ingest.preparation.contamination import RUN_WORDS, Benchmarks
from pipeline.ingest.preparation.encoder import Trial, try_engines
from pipeline.ingest.preparation.parts import part_bytes, plan_parts
from pipeline.ingest.preparation.pieces import Piece
from pipeline.ingest.preparation.scheduler import Scheduler
from pipeline.ingest.readers import HOW_TO_SKIP, BrokenRow, Span
from pipeline.ingest.screening import Findings
from pipeline.ingest.tokenizer import Tokenizer
from pipeline.locks import is_in_use, lease, presence
from pipeline.storage import sync, write_json

_SAMPLE_BYTES = 100_000
_STALE_SECONDS = 70  # NFS may show a folder as it was up to a minute ago.
_RECORDS = ("json", "jsonl", "parquet", "arrow")
_QUICK_ASSEMBLY_BYTES = 10**9
# Bytes of text in a byte of file, for the estimate of disk space.
_COMPRESSED_RATIO = 3.0
_PARQUET_RATIO = 1.7


@dataclass(frozen=True)
class Job:
    cache: Cache
    name: str
    input: Input
    tokenizer: Tokenizer
    share: float
    dedup: bool
    benchmarks: tuple[Input, ...]

    @cached_property
    def _settings(self) -> list:
        benchmarks = [benchmark.key for benchmark in self.benchmarks]
        return [store.FORMAT, self.input.reading, self.tokenizer.digest, float(self.share), self.dedup, benchmarks]

    @cached_property
    def _key(self) -> str:
        return key_of([self._settings, self.input.key])

    @cached_property
    def _folder(self) -> Path:
        """Jobs that differ only by edits to the files share the first half of the name."""
        return self.cache.work / f"{key_of([READING, self._settings, self.input.files[0].location])}-{self._key}"

    def result(self) -> Prepared | None:
        """One from an earlier reading serves only for records, which were never taken for something else."""
        found = self.cache.prepared(self._key)
        if found and found.reading < READING:
            source, in_records = self.input.source, all(file.format in _RECORDS for file in self.input.files)
            if self._tokenizing_has_changed or not in_records or source.delimiter or source.split_on != "file":
                return None
        return found

    def supersedes(self, earlier: Prepared) -> bool:
        """For a store from an earlier reading: whether only a change to the files could now lead to other tokens."""
        if (found := self.cache.prepared(self._key)) and found.store == earlier.store:
            return False
        try:
            findings = screen(self.input.source, self.input.files)
        except UserError:
            return False
        read_otherwise = any(file.format in ("csv", *ARCHIVES) for file in self.input.files)
        return not (findings.mistaken or read_otherwise or self._tokenizing_has_changed)

    @cached_property
    def _tokenizing_has_changed(self) -> bool:
        """Since the first reading, which had other rules for words, for NFC and for text that is lost."""
        return bool(self.benchmarks or self.tokenizer.normalizer or not Coverage(self.tokenizer).lossless)

    def run(self) -> Prepared:
        """Do this process's share of what is left, and wait for the rest."""
        try:
            if self.result() is None:
                with self._joined():
                    self._work()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise RunFailed(
                    f"There is no room left in {self.cache.root}. Free some (see `pipeline cache`) and run again to "
                    "carry on, or set data.cache_dir to a larger disk."
                ) from None
            # Another process may have finished, and cleared the folder away.
            gone = error.errno in (errno.ENOENT, errno.ESTALE) and str(self.cache.root) in str(error.filename)
            if not (self._result_once_visible() if gone else self.result()):
                raise
        if (result := self._result_once_visible()) is None:
            raise RunFailed(f"The store of {self.name} was removed from {self.cache.root} just now. Run again.")
        if exists(self._folder) and not is_in_use(self._folder):
            discard(self._folder)
        if result.broken and not self.input.source.skip_bad_rows:
            raise UserError(f"{result.first_broken} {HOW_TO_SKIP}")
        return result

    def _result_once_visible(self) -> Prepared | None:
        deadline = time.monotonic() + _STALE_SECONDS
        while not (result := self.result()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return result

    @property
    def _is_handed_over(self) -> bool:
        """Whether the work folder's tokens have gone into a store."""
        return exists(self._folder / "sealed", below=self._folder) and not exists(self._folder / "store")

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """Enter the work folder, taking over that of an attempt from before some files were fixed or added."""
        self.cache.create()
        family = self._folder.name.partition("-")[0]
        with lease(self.cache.work / f".{family}.lock"):
            if self._is_handed_over and not is_in_use(self._folder) and not self.result():
                discard(self._folder)  # That store has since been removed.
            for other in self.cache.work.glob(f"{family}-*"):
                if other == self._folder or is_in_use(other):
                    continue
                if exists(self._folder) or exists(other / "sealed"):
                    discard(other)
                else:
                    other.rename(self._folder)
            self._folder.mkdir(exist_ok=True)
            if not is_in_use(self._folder):
                for draft in self._folder.glob(".*"):
                    discard(draft)
                write_json(self._folder / "about.json", {"name": self.name})
            here = presence(self._folder)
        try:
            yield
        finally:
            here.release()

    def _work(self) -> None:
        if self.result():
            return
        source, files = self.input.source, self.input.files
        trial = Trial("tokenizers", "", tokens_per_byte=1 / 2)
        if source.format != "tokens":
            sample = read_head(source.model_copy(update={"skip_bad_rows": True}), files, self._sample_bytes)
            trial = try_engines(self.tokenizer, list(sample))
        task = Task(
            folder=self._folder,
            source=source,
            tokenizer=self.tokenizer,
            dtype=store.token_dtype(self.tokenizer.vocab_size),
            coverage=Coverage(self.tokenizer),
            engine=trial.engine,
            share=self.share,
            dedup=self.dedup,
            benchmarks=self._read_benchmarks(),
            # Only a file that can't be split fills more than one piece. Downloads fail more, so they save more often.
            piece_bytes=part_bytes(files) * (1 if files[0].is_remote else 4),
        )
        self._announce(task, trial)
        pieces = Scheduler(task, plan_parts(files, source), self.name).run()
        with lease(self._folder / "assembly.lock"):
            if not (self.result() or self._is_handed_over):
                self._finish(task, pieces)

    @property
    def _sample_bytes(self) -> int:
        """No token is shorter than a byte, so this reads nothing that `max_tokens` would leave unread."""
        return min(_SAMPLE_BYTES, self.input.source.max_tokens or _SAMPLE_BYTES)

    def _read_benchmarks(self) -> Benchmarks | None:
        if not self.benchmarks:
            return None
        found = Benchmarks(
            text for entry in self.benchmarks for text in read_utf8(entry.source, entry.files, warn=True)
        )
        if not len(found):
            say(f"No document in data.decontaminate has {RUN_WORDS} words, so it drops nothing.")
        return found

    def _announce(self, task: Task, trial: Trial) -> None:
        files = self.input.files
        tokens = sum(map(_text_bytes, files)) * trial.tokens_per_byte
        needed = min(tokens, task.source.max_tokens or tokens) * task.dtype.itemsize
        free = shutil.disk_usage(self.cache.root).free
        formats = ", ".join(sorted({file.format for file in files}))
        verb, means = ("tokenizing", f" with {trial.description}") if trial.description else ("copying the ids of", "")
        say(
            f"{self.name}: {verb} {len(files):,} file{'s' * (len(files) > 1)} "
            f"({formats}; {size(sum(file.size for file in files))}){means}. "
            f"This needs about {size(needed)} of disk in {self.cache.root}, "
            f"which has {'only ' * (needed > free)}{size(free)} free."
        )
        if finished := len(list(self._folder.glob("[!.]*/piece.json"))):
            say(f"{self.name}: carrying on after {finished:,} finished shard{'s' * (finished > 1)}.")

    def _finish(self, task: Task, pieces: list[Piece]) -> None:
        self.input.require_unchanged()
        findings = Findings()
        for piece in pieces:
            findings.add(piece.findings)
        findings.refuse_if_mostly_mistaken(task.source)
        selection = select(task, pieces)
        first_broken = next((piece.first_broken for piece in pieces if piece.first_broken), None)
        counts = {name: sum(getattr(piece, name) for piece in pieces) for name in ("empty", "contaminated", "broken")}
        first = _broken_row(**first_broken) if first_broken else None
        if not sum(selection.documents):
            raise self._no_documents(counts, first)

        draft = self._folder / "store"
        draft.mkdir(exist_ok=True)
        (self._folder / "sealed").touch()  # From here on, pieces give up their tokens to the draft.
        if (token_bytes := sum(selection.tokens) * task.dtype.itemsize) > _QUICK_ASSEMBLY_BYTES:
            say(f"{self.name}: putting {size(token_bytes)} of tokens in order and hashing them.")
        digests = assemble(task, selection, draft)
        write_json(draft / "about.json", {"name": self.name, "tokenizer": self.tokenizer.digest})
        sync(draft)
        result = Prepared(
            store=key_of([self.tokenizer.digest, digests]),
            by_position=selection.cut is not None,
            held_out_copies=count_held_out_copies(task, selection),
            duplicates=selection.duplicates,
            first_broken=first.description() if first else None,
            lost_bytes=findings["lost"].size,
            warnings=findings.warnings(task.source),
            reading=READING,
            **counts,
        )
        self.cache.remember(self._key, asdict(result))
        publish(draft, self.cache.stores / result.store)
        sync(self.cache.stores)

    def _no_documents(self, counts: dict[str, int], first: BrokenRow | None) -> UserError:
        found = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "no rows"
        remedy = first.description() if first else "Check its files and text_field, and data.decontaminate."
        return UserError(f"The source {self.name} has no documents to use ({found}). {remedy}")


def _broken_row(span: dict, number: int, problem: str) -> BrokenRow:
    """The inverse of `asdict`."""
    return BrokenRow(Span(InputFile(**span["file"]), span["start"], span["stop"]), number, problem)


def _text_bytes(file: InputFile) -> float:
    return file.size * (_COMPRESSED_RATIO if file.compression else _PARQUET_RATIO if file.format == "parquet" else 1)
