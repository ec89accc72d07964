"""Encode conversations by the tokenizer's own template, and mark the tokens of their answers.

In a sequence, a token that counts in the loss is stored as it is, and any other as its complement, which is negative.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

from ..spec.errors import ConfigError
from .conversations import Conversation, read_conversation
from .corpus import CHARACTERS_PER_TOKEN, in_groups
from .records import Record, shown
from .store import Tally

_SHOWN_PARTS, _SHOWN_CHARACTERS = 6, 400
_CALLS = "tool calls"


@dataclass
class Rendering:
    text: str
    spans: list[tuple[int, int]]  # of the answers, in characters
    is_cut: bool = False


def tokens_of(sequence: numpy.ndarray) -> numpy.ndarray:
    return numpy.maximum(sequence, ~sequence)


def encode_chats(tokenizer: Any, length: int, records: Iterator[Record], tally: Tally) -> Iterator[list[numpy.ndarray]]:
    """The sequences of each conversation that has an answer in its first ``length`` tokens."""
    tried: set[str] = set()

    def render(record: Record) -> tuple[Record, list[Rendering]]:
        conversation = read_conversation(record)
        renderings = _render(tokenizer, conversation, length * CHARACTERS_PER_TOKEN)
        if renderings:
            _note_unseen(tokenizer, conversation, tried, tally)
        return record, renderings

    for group in in_groups(map(render, records), lambda item: sum(len(rendering.text) for rendering in item[1])):
        for record, renderings in group:
            for rendering in renderings:
                record.text(rendering.text, "the conversation")  # tools and names reach it unchecked
        encoded = _encode(tokenizer, [rendering for _, renderings in group for rendering in renderings])
        for record, renderings in group:
            whole = list(itertools.islice(encoded, len(renderings)))
            kept = [sequence[:length] for sequence in whole if (sequence[:length] >= 0).any()]
            if not kept:
                reason = f"with no answer in the first {length} tokens, which model.context or data.length sets"
                tally.drop(reason if renderings else "without a question or an answer", record.place)
                continue
            tally.cut += renderings[-1].is_cut or any(len(sequence) > length for sequence in whole)
            tally.largest_token = max(tally.largest_token, *(int(tokens_of(sequence).max()) for sequence in kept))
            tally.example = tally.example or _example(tokenizer, kept[0], record.place)
            yield kept


def _render(tokenizer: Any, conversation: Conversation, limit: int) -> list[Rendering]:
    """One text, unless the template rewrites earlier turns, as those do that drop past reasoning.

    Then an answer gets a text of its own, so that it follows what the model will see when it answers.
    """
    renderings: list[Rendering] = []
    for at in conversation.answers:
        prompt = _apply(tokenizer, conversation, at, add_generation_prompt=True)
        text = _apply(tokenizer, conversation, at + 1, add_generation_prompt=False)
        span = (_answer_start(prompt, text, conversation.messages[at]["content"]), len(text))
        earlier = renderings.pop().spans if renderings and text.startswith(renderings[-1].text) else []
        renderings.append(Rendering(text[:limit], [*earlier, span], len(text) > limit))
        if len(text) > limit:
            break
    return renderings


def _note_unseen(tokenizer: Any, conversation: Conversation, tried: set[str], tally: Tally) -> None:
    """A template passes over what it does not know. Try it on the first of each kind, with and without."""
    for kind, at, other in _alterations(conversation):
        if kind not in tried:
            tried.add(kind)
            try:
                if (
                    len({_apply(tokenizer, one, at + 1, add_generation_prompt=False) for one in (conversation, other)})
                    > 1
                ):
                    continue
            except ConfigError:  # To miss the part, it has to read it.
                continue
            if kind == _CALLS:
                raise ConfigError(
                    f"{conversation.place}: the chat template leaves out tool_calls, so the model would learn to "
                    "answer without them. Choose a model that calls tools, or a data.template that shows them."
                )
            tally.unseen[kind] = conversation.place


def _alterations(conversation: Conversation) -> Iterator[tuple[str, int, Conversation]]:
    """Each part that a template may leave out, the first answer to depend on it, and the conversation without it."""
    messages = conversation.messages
    if conversation.tools:
        yield "the tools", conversation.answers[0], replace(conversation, tools=None)
    for at, message in enumerate(messages[: conversation.answers[-1] + 1]):
        if "tool_calls" in message and at in conversation.answers:
            kind, other = _CALLS, {key: value for key, value in message.items() if key != "tool_calls"}
        elif message["role"] in ("system", "tool") and message["content"].strip():
            kind, other = f"{message['role']} messages", message | {"content": "0" + message["content"]}
        else:
            continue
        answer = next(answer for answer in conversation.answers if answer >= at)
        yield kind, answer, replace(conversation, messages=[*messages[:at], other, *messages[at + 1 :]])


def _apply(tokenizer: Any, conversation: Conversation, count: int, add_generation_prompt: bool) -> str:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            conversation.messages[:count],
            tools=conversation.tools,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{conversation.place}: the chat template refuses this conversation: {shown(error, 200).rstrip('.')}. "
            "Mend or remove the row, or set data.template."
        ) from None


def _answer_start(prompt: str, text: str, answer: str) -> int:
    """After the generation prompt. A few templates word the prompt otherwise once it is answered."""
    if text.startswith(prompt):
        return len(prompt)
    parting = _shared(prompt, text)
    return max(parting, text.rfind(answer.strip()) if answer.strip() else 0)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def _encode(tokenizer: Any, renderings: list[Rendering]) -> Iterator[numpy.ndarray]:
    if not renderings:
        return
    has_offsets = getattr(tokenizer, "is_fast", False)
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    batch = tokenizer([rendering.text for rendering in renderings], return_offsets_mapping=has_offsets, **options)
    for row, rendering in enumerate(renderings):
        tokens = numpy.array(batch["input_ids"][row], numpy.int32)
        marks = list(itertools.chain(*rendering.spans))
        # A token that joins the end of a prompt to the start of its answer belongs to the answer.
        if has_offsets:
            bounds = numpy.searchsorted([end for _, end in batch["offset_mapping"][row]], marks, side="right").tolist()
        else:
            starts = tokenizer([rendering.text[:mark] for mark in marks], **options)["input_ids"]
            bounds = [_shared(start, batch["input_ids"][row]) for start in starts]
        sequence = ~tokens
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            sequence[max(start, 1) : end] = tokens[max(start, 1) : end]  # nothing predicts the first token
        yield sequence


def _example(tokenizer: Any, sequence: numpy.ndarray, place: str) -> str:
    parts = numpy.split(sequence, numpy.flatnonzero(numpy.diff(sequence >= 0)) + 1)
    texts = [shown(tokenizer.decode(tokens_of(part).tolist()), _SHOWN_CHARACTERS) for part in parts[:_SHOWN_PARTS]]
    marked = "".join(f"[[{text}]]" if number % 2 else text for number, text in enumerate(texts))
    return f"The loss counts the tokens in [[ ]], as in {place}:\n  {marked}{' ...' * (len(parts) > _SHOWN_PARTS)}"
