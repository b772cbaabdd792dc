"""A command's flags, as `HfArgumentParser` takes them in any version, and which of them have been read."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from pipeline.errors import UserError
from pipeline.launch.files import read_json

_BOOLEANS = dict.fromkeys(["yes", "true", "t", "y", "1"], True) | dict.fromkeys(["no", "false", "f", "n", "0"], False)


class Flags:
    def __init__(self, words: Sequence[str], known: Collection[str] = ()) -> None:
        """`words` may also be the path of one JSON file. A flag may be cut short to a prefix of one of `known`."""
        is_file = len(words) == 1 and words[0].endswith(".json") and not words[0].startswith("-")
        given = _from_json(Path(words[0])) if is_file else _from_words(words)
        self._values: dict[str, list[str]] = {}
        self._read: set[str] = set()
        for name, values in given:
            if name not in known and name.removeprefix("no_") in known:
                name, values = name.removeprefix("no_"), ["false"]
            longer = [each for each in known if each.startswith(name)]
            self._values[longer[0] if len(longer) == 1 else name] = values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def unread(self) -> dict[str, list[str]]:
        return {name: values for name, values in self._values.items() if name not in self._read}

    def leave_unread(self, name: str) -> None:
        """For a flag that turns out to have no equal with the value that it has."""
        self._read.discard(name)

    def words(self, name: str) -> list[str]:
        self._read.add(name)
        return self._values.get(name, [])

    def text(self, name: str, default: str | None = None) -> str | None:
        words = self.words(name)
        if name in self and len(words) != 1:
            raise UserError(f"--{name} takes one value, and has {' '.join(words) or 'none'}.")
        return words[0] if words else default

    def number(self, name: str, default: float) -> float:
        text = self.text(name)
        try:
            value = default if text is None else float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"--{name} is {text!r}, which is not a number.")
        return value

    def integer(self, name: str, default: int = 0) -> int:
        value = self.number(name, default)
        if value != int(value):
            raise UserError(f"--{name} is {value}, which is not a whole number.")
        return int(value)

    def switch(self, name: str, default: bool = False) -> bool:
        if not self.words(name):
            return name in self or default
        text = str(self.text(name))
        if text.lower() not in _BOOLEANS:
            raise UserError(f"--{name} is {text!r}, which is neither true nor false.")
        return _BOOLEANS[text.lower()]


def _from_words(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    given: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            given.append((name.replace("-", "_"), [value] if equals else []))
        elif given:
            given[-1][1].append(word)
        else:
            raise UserError(f"{word!r} is not a flag. Give run_clm's flags, or its whole command, after `--`.")
    return given


def _from_json(path: Path) -> list[tuple[str, list[str]]]:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    values = read_json(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} should be a JSON object of run_clm's arguments.")
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items() if value is not None}
    return [(name, [each if isinstance(each, str) else json.dumps(each) for each in lists[name]]) for name in lists]
