"""A source's `template`: text with `{names}` in it. A name is only ever looked up, and never evaluated."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

TEXT, PATH = "text", "path"

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}|[{}]")


@dataclass(frozen=True)
class DocumentTemplate:
    literals: tuple[str, ...]
    """What stands before each of `names`, and last of all what follows them."""
    names: tuple[str, ...]
    has_text: bool
    """Without the text, a document is made of columns alone."""
    columns: tuple[str, ...]
    """Its names but the text's, each once."""

    def pieces(self, values: Mapping[str, bytes]) -> list[bytes]:
        """Its literals, with the values between them."""
        pieces = [self.literals[0].encode()]
        for name, literal in zip(self.names, self.literals[1:], strict=True):
            pieces += values[name], literal.encode()
        return pieces


@lru_cache(maxsize=64)
def parse_template(template: str, text_field: str) -> DocumentTemplate:
    """The source's `text_field` is another name for `{text}`. A ValueError's message follows the key's name."""
    literals, names, position = [""], [], 0
    for match in _BRACES.finditer(template):
        literals[-1] += template[position : match.start()]
        position = match.end()
        if match[1]:
            names.append(TEXT if match[1] == text_field else match[1])
            literals.append("")
        elif match[0] in ("{{", "}}"):
            literals[-1] += match[0][0]
        else:
            raise ValueError(
                f"has a template with a lone {match[0]} at character {match.start() + 1}. Put a name between braces, "
                f"as in {{path}}, or write {match[0] * 2} for the brace itself"
            )
    literals[-1] += template[position:]
    columns = tuple(dict.fromkeys(name for name in names if name != TEXT))
    if TEXT not in names and (text_field != TEXT or set(columns) <= {PATH}):
        raise ValueError("has a template without {text}, so its text would not be read. Put {text} in it")
    return DocumentTemplate(tuple(literals), tuple(names), TEXT in names, columns)
