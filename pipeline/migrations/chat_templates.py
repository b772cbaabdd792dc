"""Runs that began when `chatml` stood for a template without reasoning or tools. They keep the one that they stored."""

from collections.abc import Mapping
from typing import Any

from pipeline.corpus.preparation import tokenizer_settings
from pipeline.recipe.schema import DataSettings

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def has_tokenizer_settings(record: Mapping[str, Any], data: DataSettings) -> bool:
    """Whether a corpus record's tokenizer was made for the settings that `data` has."""
    settings = [tokenizer_settings(data)]
    if data.chat_template == "chatml":
        settings.append(tokenizer_settings(data, [data.start_token, data.parse_special_tokens, _CHATML]))
    return record["tokenizer"]["settings"] in settings
