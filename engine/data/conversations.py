"""Turn a row in any of the usual layouts into the messages that a chat template takes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .records import Columns, Record, folded, shown

COLUMNS = Columns(
    layouts=(
        ("messages",),
        ("conversations",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("instruction", "response"),
        ("prompt", "response"),
        ("question", "answer"),
    ),
    optional=("input", "context", "system", "history", "tools"),
    advice="data=chat needs messages, conversations, prompt and completion, or instruction and output. Rename them.",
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
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_CALLS = ("tool_calls", "function_call")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages that count in the loss
    tools: list[Any] | None


def read_conversation(record: Record) -> Conversation:
    fields = record.fields
    # A table of rows in several layouts has every column in every row.
    layout = COLUMNS.layout_in([name for name, value in fields.items() if _is_given(value)])
    messages = [_message(record, turn) for turn in _turns(record, layout)] if layout else []
    system = record.text(fields.get("system"), "system")
    if messages and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    # A weight of 0 is how OpenAI's format leaves an answer out of the loss. An opening answer has no prompt.
    weights = [message.pop("weight", 1) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise record.error("a message's weight must be the number 0 or 1. Mend it.")
    answers = [
        at
        for at, message in enumerate(messages)
        if at and weights[at] and message["role"] == "assistant"
        if message["content"].strip() or message.get("tool_calls")
        if messages[at - 1]["content"].strip() or messages[at - 1]["role"] != "user"
    ]
    return Conversation(record.place, messages, answers, _tools(record, fields, "tools") or None)


def _is_given(value: Any) -> bool:
    return value is not None and value == value and not (isinstance(value, str) and not value.strip())


def _turns(record: Record, layout: tuple[str, ...]) -> list[Any]:
    if len(layout) == 1:
        return _listed(record, record.fields, layout[0])
    question, answer = (record.fields[name] for name in layout)
    if isinstance(question, list) or (isinstance(question, str) and _MESSAGES_AS_TEXT.match(question)):
        is_listed = isinstance(answer, list) or (isinstance(answer, str) and _MESSAGES_AS_TEXT.match(answer))
        reply = _listed(record, record.fields, layout[1]) if is_listed else [{"role": "assistant", "content": answer}]
        return _listed(record, record.fields, layout[0]) + reply
    asked = [record.text(record.fields.get(name), name) for name in (layout[0], "input", "context")]
    pairs = [*_listed(record, record.fields, "history"), ["\n\n".join(text for text in asked if text.strip()), answer]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise record.error("history must be a list of [question, answer] pairs. Mend it, or rename the column.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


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
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise record.error(f"only text can be trained on, not {shown(content)}. Mend or remove the row.")
        content = "".join(part["text"] for part in content)
    if "function_call" in keys and "tool_calls" not in keys:  # OpenAI's earlier format, which no template reads
        keys["tool_calls"] = [{"type": "function", "function": keys.pop("function_call")}]
    keys["tool_calls"] = [_tool_call(record, call) for call in _tools(record, keys, "tool_calls")]
    if not keys["tool_calls"]:  # templates ask whether the key is there
        del keys["tool_calls"]
    return {"role": _ROLES[folded(role)], "content": record.text(content, "a message's content"), **keys}


def _tool_call(record: Record, call: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, which a template would quote once more."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    arguments = _parsed(record, function.get("arguments") or {}, "a tool call's arguments")
    return call | {"function": function | {"arguments": arguments}}
