"""Read one YAML file strictly, keeping each key's line.

Stock loaders keep the last of two equal keys, read ``1e-4`` as text and ``010`` as eight, and expand aliases without
bound. So PyYAML only parses here, and the values are built from its nodes.
"""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.text import read_text, reading
from tightfit.engine.spec.words import read_scalar

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000
MAX_KEY_LENGTH = 1000
MAX_INTERPOLATIONS = 2000
# Text pasted from a web page brings spaces that look ordinary, and characters that do not show at all.
_PASTED = dict.fromkeys(map(ord, "\u00a0\u2007\u2009\u202f"), " ") | dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))
_NOT_TEXT = "the control character U+%04X is not plain text. Remove it, and save the file as UTF-8 text"
_YAML_TAG = "tag:yaml.org,2002:"


@dataclass
class Document:
    path: Path
    text: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key
    texts: dict[str, str] = field(default_factory=dict)  # each single value as it was written

    def where(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}" if key in self.lines else str(self.path)


def read_yaml(path: Path) -> Document:
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} is not a regular file. Save the config in one, and give its path.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(
                f"{path} is larger than {MAX_FILE_BYTES // 1024} KiB, the limit for a config file. "
                "Keep data in files of its own and name them by path."
            )
    document = Document(path, read_text(path).translate(_PASTED))
    root = _parse(document)
    if root is None:
        return document
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(
            f"{path}, line {root.start_mark.line + 1}: expected `key: value` lines, with a colon and a space, "
            "as in `strategy: dtr`."
        )
    document.values = _Builder(document).build(root, "", 0)
    return document


def excess_of_key(key: str) -> str | None:
    """What is said of a dotted key that is past the limits."""
    if len(key) <= MAX_KEY_LENGTH and key.count(".") <= MAX_DEPTH:
        return None
    return f"{key[:40]}... has more than {MAX_DEPTH} levels or {MAX_KEY_LENGTH} characters, the limit. Flatten it"


def _parse(document: Document) -> yaml.Node | None:
    # Tabs at the end of a line or before a comment cannot change the meaning, but PyYAML refuses them.
    text = re.sub(r"(?<![ \t])[ \t]+(?=#|$)", lambda space: " " * len(space[0]), document.text, flags=re.MULTILINE)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # composing recurses, so bound the depth first
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"{document.path}: nested deeper than {MAX_DEPTH} levels, the limit. Flatten it.")
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.value]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(document.path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{document.path}, line {line}: {_NOT_TEXT % error.character}.") from None
    if len(roots) > 1:
        line = roots[1].start_mark.line + 1
        raise ConfigError(f"{document.path}, line {line}: a second document starts. Keep one job in a file.")
    return roots[0] if roots else None


def _explain(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    if error.context_mark and ("simple key" in str(error.context) or "quoted" in str(error.context)):
        mark = error.context_mark
    number = mark.line if mark else 0
    line = text.split("\n")[number]
    if "\t" in line:
        fix = "a tab is not allowed in YAML. Use spaces"
    elif line.startswith("```"):
        fix = "this is the fence of a Markdown block. Remove it"
    elif "escape" in str(error.problem):
        fix = "a backslash in double quotes starts an escape. Use single quotes"
    else:
        fix = f"{error.problem}. Write `key: value`, indent with spaces, and quote a value that holds `: `"
    return f"{path}, line {number + 1}: {fix}."


@dataclass
class _Builder:
    document: Document
    values: int = 0
    interpolations: int = 0
    characters: int = 0

    def build(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES} values or {MAX_DEPTH} levels"
            raise self._error(node, f"more than {limits} with aliases expanded, the limit. Use fewer aliases")
        if node.tag.removeprefix(_YAML_TAG) == node.tag or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not read. Name code with `_target_: module.function`")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, f"{key}.{index}", depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        self.interpolations += node.value.count("${")
        if self.interpolations > MAX_INTERPOLATIONS:
            raise self._error(node, f"more than {MAX_INTERPOLATIONS} interpolations, the limit. Write values out")
        self.characters += len(node.value)
        if self.characters > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 1024} KiB"
            raise self._error(node, f"more than {limit} of text with aliases expanded, the limit. Use fewer aliases")
        self.document.texts[key] = node.value
        return node.value if node.style else read_scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, parent: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(name_node, "a key must be a plain name")
            name = name_node.value
            if name == "<<":
                merged = self._merged(value_node, parent, depth)
                continue
            key = f"{parent}.{name}" if parent else name
            if excess := excess_of_key(key):
                raise self._error(name_node, excess)
            if name in own:
                raise self._error(name_node, f"{key} is already set on line {self.document.lines[key]}. Keep one")
            own[name] = self.build(value_node, key, depth + 1)
            self.document.lines[key] = name_node.start_mark.line + 1
        return merged | own

    def _merged(self, node: yaml.Node, parent: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise self._error(source, "`<<` merges mappings only")
            merged = self.build(source, parent, depth + 1) | merged
        return merged

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self.document.path}, line {node.start_mark.line + 1}: {message}.")
