"""Write a conversation out by a chat template, so that each answer follows what the model sees when it generates.

A template is arbitrary Jinja. What it does with a message is found out by rendering it with a marker in its place.
"""

import contextlib
import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..spec.errors import ConfigError
from .conversations import Conversation
from .records import shown

_MARKER = "Q7marker7Q"
_THOUGHT = re.compile(r"\s*(?:<think>)?\s*(.*?)\s*</think>", re.DOTALL)
_CALLS, _LATER_CALLS = "tool_calls", "all but the first of an answer's tool_calls"
_ESSENTIAL = (_CALLS, _LATER_CALLS, "tool messages", "assistant messages")


@dataclass
class Rendering:
    text: str
    spans: list[tuple[int, int]]  # of the answers, in characters
    is_cut: bool = False


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tried: set[str] = set()
        # The token at which generation must stop, and the text to put after an answer if the template does not.
        self.end_token, self._ending = self._find_end()

    def render(self, conversation: Conversation, limit: int, notes: dict[str, str]) -> list[Rendering]:
        """One text, unless the template rewrites earlier turns, as those do that drop past reasoning.

        Then an answer gets a text of its own. ``notes`` is told what the template leaves out.
        """
        self._adapt_arguments(conversation)
        renderings: list[Rendering] = []
        for at in conversation.answers:
            text, start = self._through_answer(conversation, at, notes)
            earlier = renderings.pop().spans if renderings and text.startswith(renderings[-1].text) else []
            renderings.append(Rendering(text[:limit], [*earlier, (start, len(text))], len(text) > limit))
            if len(text) > limit:
                break
        if renderings:
            self._note_what_is_left_out(conversation, notes)
        return renderings

    def prompt(self, conversation: Conversation) -> str:
        """The text that the model goes on from, to answer the last message."""
        self._adapt_arguments(conversation)
        return self._apply(conversation, len(conversation.messages), is_prompt=True)

    def last_question(self, prompt: str) -> str:
        """The last message in a prompt, without what the template puts around it."""
        turns = [{"role": role, "content": _MARKER} for role in ("user", "assistant", "user")]
        with contextlib.suppress(ConfigError, ValueError):
            first, _, later, opening = self.prompt(Conversation("", turns, [], None)).split(_MARKER)
            header = first[len(first) - shared(first[::-1], later[::-1]) :]
            return prompt.removesuffix(opening).rpartition(header)[2].strip()
        return prompt

    def _through_answer(self, conversation: Conversation, at: int, notes: dict[str, str]) -> tuple[str, int]:
        """The text up to the end of an answer, and where the answer starts."""
        prompt, text = self._apply(conversation, at, is_prompt=True), self._apply(conversation, at + 1)
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._after_prompt(conversation, at, prompt, text)
        message = conversation.messages[at]
        inline = _THOUGHT.match(message["content"]) if "</think>" in message["content"] else None
        thought = inline[1] if inline else str(message.get("reasoning", "")).strip()
        said = message["content"][inline.end() if inline else 0 :].strip()  # which may spell a short thought
        if thought and thought not in text[start:].replace(said, "", 1):
            if prompt.rstrip().endswith("</think>") or not (inline or "</think>" in str(self._tokenizer.chat_template)):
                notes.setdefault("The template leaves out reasoning", conversation.place)
            else:  # DeepSeek-R1's drops it even from the last answer, though the model generates it.
                written = inline[0].lstrip() if inline else f"<think>\n{thought}\n</think>\n\n"
                answer = re.sub(r"^\s*(<think>)?\s*</think>", "", text[start:])  # in place of an empty thought
                before = text[:start]
                if prompt.rstrip().endswith("<think>"):
                    before, written = prompt, written.removeprefix("<think>").lstrip()
                text, start = before + written + answer, len(before)
        return text + self._ending, start

    def _after_prompt(self, conversation: Conversation, at: int, prompt: str, text: str) -> tuple[str, int]:
        """For a template that words the prompt otherwise once it is answered.

        The history is the prompt's: Mistral's template shows the system message only beside the last message.
        """
        asked = _changed(conversation, at - 1, content=conversation.messages[at - 1]["content"] + _MARKER)
        _, is_shown, opening = self._apply(asked, at, is_prompt=True).partition(_MARKER)
        _, is_kept, turn = self._apply(asked, at + 1).partition(_MARKER)
        history = prompt.removesuffix(opening)
        if not (is_shown and is_kept and prompt.endswith(opening)):
            asked, history, opening, turn = conversation, "", prompt, text
        if turn.startswith(opening):
            return history + turn, len(prompt)
        # The prompt opens a thought, say, which the answer lacks. The answer starts where another would differ.
        other = replace(asked, messages=[*asked.messages[:at], {"role": "assistant", "content": "\x01"}])
        other_turn = self._apply(other, at + 1).split(_MARKER, 1)[-1]
        return history + turn, len(history) + shared(turn, other_turn)

    def _find_end(self) -> tuple[int | None, str]:
        tokenizer = self._tokenizer
        added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if str(token).strip()}
        roles = (("system", "Help"), ("user", "Hello"), ("assistant", _MARKER), ("user", "Thanks"))
        for turns in (roles[1:], roles):  # Some templates refuse a system message, and others need one.
            probe = Conversation("", [{"role": role, "content": text} for role, text in turns], [], None)
            with contextlib.suppress(ConfigError):
                closing, following = (self._apply(probe, len(turns) - n).partition(_MARKER)[2] for n in (1, 0))
                break
        else:
            return tokenizer.eos_token_id, ""
        if found := [number for number, text in added.items() if text in closing]:
            first = min(found, key=lambda number: closing.index(added[number]))
            return tokenizer.eos_token_id if tokenizer.eos_token_id in found else first, ""
        # GLM's models end an answer by opening the next turn.
        opening = (number for number, text in added.items() if following.removeprefix(closing).startswith(text))
        end = next(opening, tokenizer.eos_token_id)
        return end, "" if end is None else tokenizer.convert_ids_to_tokens(end)

    def _adapt_arguments(self, conversation: Conversation) -> None:
        """Most templates write a call's arguments as JSON. Others want JSON text: they fail on a dict, or print it."""
        calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
        functions = [
            call["function"] for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)
        ]
        if not functions:
            return
        try:
            text = self._apply(conversation, max(conversation.answers, default=len(conversation.messages)) + 1)
            if not any(function["arguments"] and str(function["arguments"]) in text for function in functions):
                return
        except ConfigError:
            pass
        for function in functions:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)

    def _note_what_is_left_out(self, conversation: Conversation, notes: dict[str, str]) -> None:
        """A template passes over what it does not know. Try it on the first of each kind, with and without."""
        for kind, at, other in _alterations(conversation):
            if kind in self._tried:
                continue
            self._tried.add(kind)
            try:
                if self._through_answer(conversation, at, {}) != self._through_answer(other, at, {}):
                    continue
            except ConfigError:  # To miss the part, it has to read it.
                continue
            if kind in _ESSENTIAL:
                fix = "Give each call an answer of its own, choose" if kind == _LATER_CALLS else "Choose"
                raise ConfigError(
                    f"{conversation.place}: the chat template leaves out {kind}, so the model would learn to "
                    f"answer without them. {fix} a model whose template shows them, or set data.template."
                )
            notes[f"The template leaves out {kind}"] = conversation.place

    def _apply(self, conversation: Conversation, count: int, is_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(
                conversation.messages[:count], tools=conversation.tools, add_generation_prompt=is_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{conversation.place}: the chat template refuses this conversation: {shown(error, 200).rstrip('.')}. "
                "Mend or remove the row, or set data.template."
            ) from None


def _alterations(conversation: Conversation) -> Iterator[tuple[str, int, Conversation]]:
    """Each part that a template may leave out, the first answer to depend on it, and the conversation without it."""
    if conversation.tools:
        yield "the tools", conversation.answers[0], replace(conversation, tools=None)
    for at, message in enumerate(conversation.messages[: conversation.answers[-1] + 1]):
        answer, calls = next(answer for answer in conversation.answers if answer >= at), message.get("tool_calls", ())
        if calls and at == answer:
            yield _CALLS, at, _changed(conversation, at, tool_calls=None)
            if len(calls) > 1:
                yield _LATER_CALLS, at, _changed(conversation, at, tool_calls=calls[:-1])
        if message["content"].strip() and (at == answer or message["role"] in ("system", "tool")):
            kind = "the text beside tool calls" if calls else f"{message['role']} messages"
            yield kind, answer, _changed(conversation, at, content=message["content"] + "0")


def _changed(conversation: Conversation, at: int, **keys: Any) -> Conversation:
    """With other keys in one message. None removes a key."""
    messages = list(conversation.messages)
    messages[at] = {key: value for key, value in (messages[at] | keys).items() if value is not None}
    return replace(conversation, messages=messages)


def shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
