"""Turn a row in any of the usual layouts into the messages that a chat template takes."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .records import Columns, Record, folded, shown

PREFERENCE = ("chosen", "rejected")
COLUMNS = Columns(
    layouts=(
        ("messages",),
        ("conversations",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("instruction", "response"),
        ("prompt", "response"),
        ("question", "answer"),
        PREFERENCE,
    ),
    optional=("input", "context", "system", "history", "tools"),
    advice="data=chat needs messages, conversations, prompt and completion, or instruction and output. Rename them.",
)
_ASKING = ("messages", "conversations", "prompt", "instruction", "question", "input")
QUESTIONS = Columns(
    layouts=tuple((name,) for name in ("text", *_ASKING)),
    optional=COLUMNS.optional,
    advice="A chat model answers a column named prompt, instruction, question, text or messages. Rename one.",
)
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function_response": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_CALLS = ("tool_calls", "function_call")
# Templates differ in the key under which they look for an answer's reasoning.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# With which the formats of OpenAI, Axolotl and ms-swift leave one answer out of the loss.
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_PART_KINDS = dict.fromkeys(("text", "input_text", "output_text"), "content") | {"tool_call": "tool_calls"}
_PART_KINDS |= dict.fromkeys(("reasoning", "thinking"), "reasoning")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages that count in the loss
    tools: list[Any] | None


def read_conversation(record: Record, answer: str = "chosen") -> Conversation:
    """``answer`` says which of a preference pair's."""
    fields = record.fields
    # A table of rows in several layouts has every column in every row.
    layout = COLUMNS.layout_in([name for name, value in fields.items() if _is_given(value)])
    turns = _paired_turns(record, answer) if is_preference(record) else _turns(record, layout) if layout else []
    return _conversation(record, turns)


def read_question(record: Record) -> Conversation | None:
    """Up to the last message that the model should answer; None if there is none. An answer after it is left out."""
    asking = next((name for name in (*_ASKING, "text") if _is_given(record.fields.get(name))), None)
    conversation = _conversation(record, _question(record, asking) if asking else [])
    messages = conversation.messages
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return conversation if messages and messages[-1]["role"] != "system" and messages[-1]["content"].strip() else None


def _conversation(record: Record, turns: list[Any]) -> Conversation:
    fields = record.fields
    messages = [_message(record, turn) for turn in turns]
    system = record.text(fields.get("system"), "system")
    if messages and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    weights = [message.pop("weight", 1) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise record.error("a message's weight must be the number 0 or 1. Mend it.")
    answers = [  # An opening answer has no prompt.
        at
        for at, message in enumerate(messages)
        if at and weights[at] and message["role"] == "assistant"
        if message["content"].strip() or message.get("tool_calls")
        if messages[at - 1]["content"].strip() or messages[at - 1]["role"] != "user"
    ]
    return Conversation(record.place, messages, answers, _tools(record, fields, "tools") or None)


def is_preference(record: Record) -> bool:
    answers = [record.fields.get(name) for name in PREFERENCE]
    return all(_is_given(answer) and not isinstance(answer, bool) for answer in answers)


def _paired_turns(record: Record, answer: str) -> list[Any]:
    """The history, which does not count, and one of the two answers."""
    reply = _answer(record, answer)
    asking = next((name for name in _ASKING if _is_given(record.fields.get(name))), None)
    if asking and reply and _message(record, reply[0])["role"] == "assistant":
        history = _question(record, asking)
        if history and _message(record, history[-1])["role"] == "assistant":  # one of the two answers, once more
            history.pop()
    else:  # It is the whole conversation
        history, reply = reply[:-1], reply[-1:]
    return [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in history] + reply


def _is_listed(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value)))


def _is_given(value: Any) -> bool:
    return value is not None and value == value and not (isinstance(value, str) and not value.strip())


def _turns(record: Record, layout: tuple[str, ...]) -> list[Any]:
    if len(layout) == 1:
        return _listed(record, record.fields, layout[0])
    question, answer = layout
    if _is_listed(record.fields[question]):
        return _question(record, question) + _answer(record, answer)
    # An answer to a plain question is text, even where it looks like a list of messages.
    return [*_question(record, question), {"role": "assistant", "content": record.fields[answer]}]


def _question(record: Record, name: str) -> list[Any]:
    """With the turns before it."""
    fields = record.fields
    if name in ("messages", "conversations") or _is_listed(fields[name]):
        return _listed(record, fields, name)
    pairs = _listed(record, fields, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise record.error("history must be a list of [question, answer] pairs. Mend it, or rename the column.")
    asked = [record.text(fields.get(part), part) for part in dict.fromkeys((name, "input", "context"))]
    texts = [*itertools.chain(*pairs), "\n\n".join(text for text in asked if text.strip())]
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def _answer(record: Record, name: str) -> list[Any]:
    value = record.fields[name]
    if isinstance(value, dict):
        return [value]
    return _listed(record, record.fields, name) if _is_listed(value) else [{"role": "assistant", "content": value}]


def _listed(record: Record, fields: Mapping[str, Any], name: str) -> list[Any]:
    value = _parsed(record, fields[name], name) if _is_given(fields.get(name)) else []
    if not isinstance(value, list):
        raise record.error(f"{name} must be a list, not {shown(value)}. Mend or remove the row.")
    return [_parsed(record, item, name) for item in value]


def _tools(record: Record, fields: Mapping[str, Any], name: str) -> list[Any]:
    """Tools or their calls. A template would print the nulls that a schema adds, and the model learn to send them."""
    if record.has_schema:
        fields = {name: _without_nulls(fields.get(name))}
    return _listed(record, fields, name)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parsed(record: Record, value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise record.error(f"{name} is neither a list nor JSON text: {shown(value)}. Save it as JSON.") from None


def _message(record: Record, turn: Any) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others, as nulls.
    keys = {folded(key): value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = keys.pop("role", keys.pop("from", None)), keys.pop("content", keys.pop("value", None))
    if role is None or (content is None and len(turn) == len(keys) + 1 and keys.keys().isdisjoint(_CALLS)):
        raise record.error(f"a message needs role and content, or from and value: {shown(turn, 80)}. Mend it.")
    if folded(role) not in _ROLES:
        raise record.error(f"the role {shown(role)} is not known. Use system, user, assistant or tool.")
    if folded(role) in ("function_call", "tool_call") and content:  # ShareGPT gives a call a turn of its own
        content = [{"type": "tool_call", "value": content}]
    if isinstance(content, list):
        content = _join_parts(record, content, keys)
    marks = [keys.pop(key) for key in _WEIGHT_KEYS if key in keys]
    keys["weight"] = next((mark for mark in marks if mark != 1), 1)
    if reasoning := next((keys[key] for key in _REASONING_KEYS if isinstance(keys.get(key), str) and keys[key]), None):
        keys |= dict.fromkeys(_REASONING_KEYS, record.text(reasoning, "an answer's reasoning"))
    if "function_call" in keys and "tool_calls" not in keys:  # OpenAI's earlier format, which no template reads
        keys["tool_calls"] = [{"type": "function", "function": keys.pop("function_call")}]
    keys["tool_calls"] = [_tool_call(record, call) for call in _tools(record, keys, "tool_calls")]
    if not keys["tool_calls"]:  # templates ask whether the key is there
        del keys["tool_calls"]
    return {"role": _ROLES[folded(role)], "content": record.text(content, "a message's content"), **keys}


def _join_parts(record: Record, parts: list[Any], keys: dict[str, Any]) -> str:
    """The text of a message that comes in typed parts. Its reasoning and its calls are put into ``keys``."""
    texts = []
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        given = _without_nulls(part) if isinstance(part, dict) else {}
        kind = _PART_KINDS.get(str(given.get("type", "text")))
        value = next((given[key] for key in ("text", "value", "content", "thinking") if key in given), None)
        if kind == "tool_calls" and value:
            calls = _parsed(record, value, "a function call")
            listed = calls if isinstance(calls, list) else [calls]
            keys[kind] = [*keys.get(kind, ()), *({"type": "function", "function": call} for call in listed)]
        elif kind is None or not isinstance(value, str):
            raise record.error(f"only text can be trained on, not {shown(part)}. Mend or remove the row.")
        elif kind == "reasoning":
            keys[kind] = keys.get(kind, "") + value
        else:
            texts.append(value)
    return "".join(texts)


def _tool_call(record: Record, call: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, which a template would quote once more."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    arguments = _parsed(record, function.get("arguments") or {}, "a tool call's arguments")
    return call | {"function": function | {"arguments": arguments}}
