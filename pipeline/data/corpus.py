"""From a recipe's `data` to token streams, doing only what has not been done."""

import re
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.console import say
from pipeline.data.store import TokenStream
from pipeline.errors import MissingFiles, UserError
from pipeline.ingest.cache import READING, Cache, Prepared, exists, key_of
from pipeline.ingest.documents import check_readable
from pipeline.ingest.inputs import Input
from pipeline.ingest.preparation.job import Job
from pipeline.ingest.screening import refuse_whole_dataset
from pipeline.ingest.tasks import as_documents, is_unfetched_task
from pipeline.ingest.tokenizer import Tokenizer
from pipeline.ingest.tokenizer_cache import Choice, by_digest, cached_tokenizer, obtain_tokenizer
from pipeline.recipe.schema import DataSettings, Source, TrainedTokenizer

RECORD_FORMAT = 1

_FILE_ENDINGS = re.compile(
    r"(\.(txt|jsonl?|ndjson|[ct]sv|parquet|arrow|tar|tgz|zip|bin|npy|gz|bz2|xz|zstd?))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class PreparedSource:
    name: str
    weight: float | None
    train: TokenStream | None
    validation: TokenStream | None
    outcome: Prepared | None = None
    """Which store this is, and what was left out of it."""
    settings: str = ""
    """A hash of the settings that decide its tokens."""


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    sources: tuple[PreparedSource, ...]
    tokenizer_settings: str = ""

    def record(self) -> dict[str, Any]:
        """What `prepare` needs to find this corpus in a copy of the cache, without the raw files."""
        return {
            "format": RECORD_FORMAT,
            "tokenizer": {"settings": self.tokenizer_settings, "digest": self.tokenizer.digest},
            "sources": [
                {"name": source.name, "settings": source.settings, "outcome": asdict(source.outcome)}
                for source in self.sources
                if source.outcome
            ],
        }


def prepare(data: DataSettings, record: dict[str, Any] | None = None) -> Corpus:
    """Tokenize what is not in the cache yet. Any number of processes may call this at once, and they share the work.

    `record` is an earlier `Corpus.record()`. It stands in for sources whose files are gone, or that an earlier release
    read by other rules.
    """
    request = _Request(data, record)
    entries = [request.look_up(wanted) for wanted in _wanted(data)]
    _refuse_training_on_validation(entries)
    for entry in entries:
        for found in (entry.input, *entry.benchmarks):
            for warning in refuse_whole_dataset(found.source, found.files) if found else ():
                say(f"{entry.wanted.name}: warning: {warning}")
    tokenizer = request.ready_tokenizer(entries)
    for entry in entries:
        if entry.input and not (tokenizer and request.job(entry, tokenizer).result()):
            check_readable(entry.input.source, entry.input.files)
    tokenizer = tokenizer or obtain_tokenizer(Choice.of(data), request.training_inputs(entries), request.cache)
    recorded = {entry.wanted.name: request.recorded(entry, tokenizer) for entry in entries if entry.gone}

    sources = []
    for entry in entries:
        wanted = entry.wanted
        outcome = recorded.get(wanted.name) or request.job(entry, tokenizer).run()
        _report(wanted, outcome)
        folder = request.cache.stores / outcome.store
        first = TokenStream(folder / "train", tokenizer.vocab_size, tokenizer.start_id)
        held_out = (
            TokenStream(folder / "validation", tokenizer.vocab_size, tokenizer.start_id) if wanted.share else None
        )
        train, validation = (first, held_out) if wanted.trains else (None, first)
        sources.append(PreparedSource(wanted.name, wanted.weight, train, validation, outcome, wanted.key(tokenizer)))
    return Corpus(tokenizer, tuple(sources), _tokenizer_settings(data))


def missing(data: DataSettings, record: dict[str, Any] | None = None) -> list[str]:
    """What `prepare` has yet to do, found without the network. Files that can't be found are an error."""
    request = _Request(data, record)
    entries = [request.look_up(wanted) for wanted in _wanted(data) if not request.needs_network(wanted)]
    _refuse_training_on_validation(entries)
    trained = isinstance(data.tokenizer, TrainedTokenizer)
    known = not trained or sum(entry.wanted.trains for entry in entries) == len(data.sources)
    tokenizer = request.ready_tokenizer(entries) if known else None
    ready = {
        entry.wanted.name
        for entry in entries
        if tokenizer and (request.recorded(entry, tokenizer) if entry.gone else request.job(entry, tokenizer).result())
    }
    lacking = [] if tokenizer else ["the trained tokenizer" if trained else f"the tokenizer {data.tokenizer}"]
    return lacking + [f"the tokens of {wanted.name}" for wanted in _wanted(data) if wanted.name not in ready]


@dataclass(frozen=True)
class _Wanted:
    """One store, as the recipe asks for it."""

    name: str
    source: Source
    trains: bool
    weight: float | None = None
    share: float = 0.0
    dedup: bool = False
    benchmarks: tuple[Source, ...] = ()

    def key(self, tokenizer: Tokenizer) -> str:
        sources = [_decisive(source) for source in (self.source, *self.benchmarks)]
        return key_of([tokenizer.digest, sources, float(self.share), self.dedup])


@dataclass(frozen=True)
class _Entry:
    """A wanted store with its files, or with the reason that they can't be found."""

    wanted: _Wanted
    input: Input | None = None
    benchmarks: tuple[Input, ...] = ()
    gone: MissingFiles | None = None


class _Request:
    """Looks for a recipe's files and tokenizer, and turns to the record for those that are gone."""

    def __init__(self, data: DataSettings, record: dict[str, Any] | None) -> None:
        if record and record["format"] > RECORD_FORMAT:
            raise UserError("A later release recorded this run's corpus. Upgrade clm-pipeline.")
        self.cache = Cache(data.cache_dir)
        self._data, self._record = data, record

    def needs_network(self, wanted: _Wanted) -> bool:
        return self._is_not_here(wanted) and not self._kept(wanted, self._recorded_tokenizer())

    def _is_not_here(self, wanted: _Wanted) -> bool:
        unlisted = any(Input.needs_network(source, self.cache) for source in (wanted.source, *wanted.benchmarks))
        return unlisted or any(is_unfetched_task(source, self.cache) for source in wanted.benchmarks)

    def look_up(self, wanted: _Wanted) -> _Entry:
        if self._is_not_here(wanted) and not self.needs_network(wanted):
            return _Entry(wanted, gone=MissingFiles(f"The dataset of {wanted.name} is not on this machine."))
        sources = (wanted.source, *(as_documents(source, self.cache) for source in wanted.benchmarks))
        try:
            found = [Input.find(source, self.cache) for source in sources]
        except MissingFiles as error:
            if self._record is None:
                raise
            return _Entry(wanted, gone=error)
        entry = _Entry(wanted, found[0], tuple(found[1:]))
        return self._or_recorded(entry)

    def _or_recorded(self, entry: _Entry) -> _Entry:
        """A run keeps the store that an earlier reading gave it, unless it is plain that its files have changed."""
        sources = self._record["sources"] if self._record else []
        if all(source["outcome"].get("reading") == READING for source in sources):
            return entry
        tokenizer = self._recorded_tokenizer()
        earlier = self._kept(entry.wanted, tokenizer)
        if not (tokenizer and earlier) or earlier.reading == READING:
            return entry
        if entry.input and not _is_whole_dataset(entry.input) and self.job(entry, tokenizer).supersedes(earlier):
            return entry
        say(f"{entry.wanted.name}: keeping the tokens that the run began with, which an earlier release prepared.")
        return _Entry(
            entry.wanted, gone=MissingFiles(f"The run's tokens of {entry.wanted.name} don't fit this recipe.")
        )

    def ready_tokenizer(self, entries: list[_Entry]) -> Tokenizer | None:
        """The tokenizer, if it needs no download or training."""
        choice = self._data.tokenizer
        if isinstance(choice, TrainedTokenizer):
            origin_is_here = not any(entry.gone for entry in entries if entry.wanted.trains)
        else:
            origin_is_here = choice == "bytes" or Path(choice).exists()
        if not origin_is_here and (recorded := self._recorded_tokenizer()):
            return recorded
        return cached_tokenizer(Choice.of(self._data), self.training_inputs(entries), self.cache)

    def training_inputs(self, entries: list[_Entry]) -> list[Input]:
        if not isinstance(self._data.tokenizer, TrainedTokenizer):
            return []
        return [self._input(entry) for entry in entries if entry.wanted.trains]

    def job(self, entry: _Entry, tokenizer: Tokenizer) -> Job:
        wanted = entry.wanted
        return Job(self.cache, wanted.name, self._input(entry), tokenizer, wanted.share, wanted.dedup, entry.benchmarks)

    def recorded(self, entry: _Entry, tokenizer: Tokenizer) -> Prepared:
        if outcome := self._kept(entry.wanted, tokenizer):
            return outcome
        raise self._unavailable(entry)

    def _input(self, entry: _Entry) -> Input:
        if entry.input is None:
            raise self._unavailable(entry)
        return entry.input

    def _unavailable(self, entry: _Entry) -> UserError:
        return UserError(
            f"{entry.gone} To do without the files, keep the run's data settings and copy its cache folder to "
            f"{self.cache.root}."
        )

    def _kept(self, wanted: _Wanted, tokenizer: Tokenizer | None) -> Prepared | None:
        for source in self._record["sources"] if self._record and tokenizer else ():
            outcome = Prepared(**source["outcome"])
            if (
                tokenizer
                and source["settings"] == wanted.key(tokenizer)
                and exists(self.cache.stores / outcome.store, below=self.cache.root)
            ):
                return outcome
        return None

    def _recorded_tokenizer(self) -> Tokenizer | None:
        if not self._record or self._record["tokenizer"]["settings"] != _tokenizer_settings(self._data):
            return None
        if self._data.tokenizer == "bytes":
            return cached_tokenizer(Choice.of(self._data), [], self.cache)
        return by_digest(self._record["tokenizer"]["digest"], self.cache)


def _wanted(data: DataSettings) -> list[_Wanted]:
    def settled(source: Source) -> Source:
        skip = data.skip_bad_rows if source.skip_bad_rows is None else source.skip_bad_rows
        return source.model_copy(update={"skip_bad_rows": skip})

    share = 0.0 if isinstance(data.validation, list) else data.validation
    names = iter(_unique_names([*data.sources, *data.validation_sources]))
    benchmarks = tuple(map(settled, data.decontaminate))
    return [
        *(_Wanted(next(names), settled(s), True, s.weight, share, data.dedup, benchmarks) for s in data.sources),
        *(_Wanted(next(names), settled(source), False) for source in data.validation_sources),
    ]


def _is_whole_dataset(found: Input) -> bool:
    try:
        refuse_whole_dataset(found.source, found.files)
    except UserError:
        return True
    return False


def _refuse_training_on_validation(entries: list[_Entry]) -> None:
    held_out = [entry.input for entry in entries if entry.input and not entry.wanted.trains]
    trained_on = [(entry.wanted.name, entry.input) for entry in entries if entry.input and entry.wanted.trains]
    for validation, (name, training) in product(held_out, trained_on):
        if file := validation.file_shared_with(training):
            raise UserError(
                f"{file.location} is in data.validation and in the training source {name}, so the "
                "model would be validated on what it was trained on. Move it, or narrow that source's path or glob."
            )


def _unique_names(sources: list[Source]) -> list[str]:
    names: list[str] = []
    for source in sources:
        name = stem = source.name or _name_from_path(source.files[0] if source.files else str(source.hub))
        copies = 1
        while name in names:
            name = f"{stem}-{(copies := copies + 1)}"
        names.append(name)
    return names


def _name_from_path(pattern: str) -> str:
    plain = [part for part in PurePosixPath(pattern).parts if not set(part) & set("*?") and part.strip("./")]
    return (_FILE_ENDINGS.sub("", plain[-1]) if plain else "") or "corpus"


def _decisive(source: Source) -> dict[str, Any]:
    """Defaults are left out, so a setting that a later release adds doesn't disown this one's records."""
    return source.model_dump(exclude={"name", "weight", "skip_bad_rows"}, exclude_defaults=True)


def _tokenizer_settings(data: DataSettings) -> str:
    options = Choice.of(data).options
    if isinstance(data.tokenizer, str):
        return key_of([data.tokenizer, *options] if options else data.tokenizer)
    return key_of([data.tokenizer.model_dump(), [_decisive(source) for source in data.sources], *options])


def _report(wanted: _Wanted, outcome: Prepared) -> None:
    counts = {
        "empty": outcome.empty,
        "duplicate": outcome.duplicates,
        "contaminated": outcome.contaminated,
        "broken": outcome.broken,
    }
    if left_out := ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count):
        first = f" The first broken one: {outcome.first_broken}" if outcome.first_broken else ""
        say(f"{wanted.name}: documents left out: {left_out}.{first}")
    for warning in outcome.warnings:
        say(f"{wanted.name}: warning: {warning}")
    if outcome.by_position:
        say(
            f"{wanted.name}: too few documents to hold out by their hash, so the split is by position: "
            f"the last {wanted.share * 100:g}% of the tokens."
        )
    if outcome.held_out_copies:
        say(
            f"{wanted.name}: warning: the training text has copies of {outcome.held_out_copies:,} of the held-out "
            "documents, so validation will look better than it is. data.dedup=true drops copies."
        )
