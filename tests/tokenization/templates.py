"""Small chat templates, each with the structure of a published family's, and conversations to give them."""

from pipeline.ingest.readers.messages import read_turn
from pipeline.tokenization.chat import ChatEncoder
from pipeline.tokenization.templates.chat import Chat
from pipeline.tokenization.tokenizer import load_tokenizer
from tests.data.corpora import write

_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"

TEMPLATES = {
    "llama": (  # It trims messages, and has a BOS.
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot|>"
        "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
    ),
    "gemma": (  # It folds the system prompt into the first turn, and its markers have no bars.
        "{% set system = messages[0].content + ' ' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}<turn>{{ m.role }}\n{{ system if loop.first }}{{ m.content }}"
        "<end_turn>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    ),
    "qwen3": (  # Only the turns since the last question keep their reasoning.
        "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}"
        "{% endif %}{% endfor %}" + _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.index > ns.last %}<think>{{ m.reasoning_content or "
        "m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}" + _CALLS + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}"
        "<|im_start|>assistant\n{{ '<think></think>' if enable_thinking is false }}{% endif %}"
    ),
    "glm": (  # Nothing ends a turn but the next one's marker.
        _TOOLS + "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}{# <|tool|> #}"
    ),
    "gpt-oss": (  # The last answer, earlier ones and tool calls each end in their own way.
        _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking and loop.last %} thinks<|say|>"
        "{{ m.thinking }}<|end|><|start|>assistant{% endif %}<|say|>{{ m.content }}" + _CALLS + "{{ '<|call|>' if "
        "m.tool_calls else '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "mistral": (  # The system prompt goes with the last message, if that is a question.
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]{{ messages[0].content + ' ' if "
        "loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]{% else %} {{ m.content + eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    "r1": (  # The generation prompt opens the reasoning, and no finished turn has any.
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '<|assistant|><think>\\n' if add_generation_prompt }}"
    ),
    "cohere": (  # Two markers close an answer. It marks the assistant's words.
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|end_response|><|end_turn|>{% endgeneration %}{% else %}{{ m.content }}<|end_turn|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    ),
    "inkling": (  # Reasoning is a message of its own, so the end of a message doesn't stop the model.
        "{% for m in messages %}<|{{ m.role }}|>{{ m.thinking + '<|end|><|assistant|>' if m.thinking }}{{ m.content }}"
        "<|end|>{{ '<|yield|>' if m.role == 'assistant' }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
    "alpaca": (  # It has no special token.
        "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    ),
}

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5}}}


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def turns(*contents, system=None):
    messages = [said(("user", "assistant")[index % 2], words) for index, words in enumerate(contents)]
    return [said("system", system), *messages] if system else messages


WITH_A_CALL = [said("user", "Q"), said("assistant", tool_calls=[CALL]), said("tool", "R"), said("assistant", "A")]


def template_file(template):
    return write("template.jinja", TEMPLATES.get(template, template).encode())


def with_template(template, tokenizer="bytes"):
    return load_tokenizer(tokenizer, chat_template="chatml" if template == "chatml" else template_file(template))


def chat(messages, tools=None, **variables):
    messages = [read_turn(turn).message for turn in messages]
    return Chat(messages, [n for n, each in enumerate(messages) if each["role"] == "assistant"], tools, variables)


def sequences(tokenizer, conversation):
    """Each as runs of ids that are in turn given and learned."""
    found = ChatEncoder(tokenizer, "tokenizers").encode(conversation).sequences
    return [[run.tolist() for run in runs] for runs in found]


def shown(tokenizer, conversation):
    """Each sequence's text, with what is learned in brackets."""
    return [
        "".join(f"⟦{tokenizer.decode(run)}⟧" if n % 2 else tokenizer.decode(run) for n, run in enumerate(runs))
        for runs in sequences(tokenizer, conversation)
    ]
