"""The Jinja in which chat templates run. They come from the Hub, so it is a sandbox.

It has the filters and functions of transformers' own, which takes a second to import and is several times as slow.
"""

import json
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    str: frozenset(("split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace")),
    LoopContext: frozenset(("first", "last", "index", "index0")),
}


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's rules, without most of the time that it spends on `message.role` and `loop.last`."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise_exception, namespace=_PublicNamespace, dict=_dict)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        if type(obj) is _PublicNamespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)  # The template put it there.
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Jinja's own is a ChainMap, which each rendering would copy slowly."""
        return {**self.globals, **(d or {})}


class _GenerationTag(Extension):
    """Some templates put `{% generation %}` around the assistant's words. It changes nothing that they write."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Python and Jinja call attributes such as `__html__` outside the sandbox, so a template may not set any."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        Namespace.__setitem__(self, name, value)


def _dict(*args: Any, **kwargs: Any) -> dict:
    """In place of the class, whose methods could change any dict."""
    return dict(*args, **kwargs)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox()


@lru_cache(maxsize=16)
def compiled(source: str) -> jinja2.Template:
    return _SANDBOX.from_string(source)


@lru_cache(maxsize=16)
def variables_read(source: str) -> frozenset[str]:
    """Every name that the template may look up."""
    return frozenset(name.name for name in _SANDBOX.parse(source).find_all(jinja2.nodes.Name) if name.ctx == "load")
