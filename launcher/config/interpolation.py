"""Resolve ``${...}`` with OmegaConf, within limits: a few lines that each repeat the one before can fill any memory."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc

from tightfit.engine.spec import environment
from tightfit.engine.spec.errors import ConfigError

from .settings import Config, map_text

MAX_LOOKUPS = 5000
MAX_CHARACTERS = 2**20
_ABSENT = object()
_variables_read: set[str] = set()


class Unresolved(ConfigError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def resolve(tree: Config, *keys: str) -> Config:
    """The values of these keys of the tree, with their interpolations resolved."""
    with _resolving(tree) as root:
        return {key: _plain(OmegaConf.select(root, key, throw_on_missing=True)) for key in keys}


def templates_of(tree: Config, *keys: str) -> Config:
    """The part of the tree under these keys whose values come from the environment, as it is written."""

    def part(node: DictConfig, written: Config, names: Iterable[str]) -> Config:
        found = {}
        for name in names:
            if isinstance(written[name], dict):
                if inner := part(node[name], written[name], written[name]):
                    found[name] = inner
            elif "${" in str(written[name]):
                _variables_read.clear()
                _plain(node[name])
                if _variables_read:
                    found[name] = written[name]
        return found

    with _resolving(tree) as root:
        return part(root, tree, keys)


@contextlib.contextmanager
def _resolving(tree: Config) -> Iterator[DictConfig]:
    for name, resolver in (("hydra", _of_hydra), ("oc.create", _create), ("oc.env", _env)):
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    try:
        with limited():
            yield OmegaConf.create(tree)
    except (OmegaConfBaseException, RecursionError) as error:
        key = str(getattr(error, "full_key", None) or "A key")
        reason = re.sub(r"^\w+ raised while resolving interpolation: ", "", str(error).splitlines()[0])
        if "recursion" in reason:
            reason = "its interpolations are nested too deeply. Write values out"
        raise Unresolved(key, f"{key}: {environment.conceal(reason)[:300]}.") from None


def escaped(value: Any) -> Any:
    """A resolved value, in the form that OmegaConf reads back unchanged."""
    return map_text(value, lambda text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """OmegaConf has no limits of its own. Every interpolation passes through the one method that is wrapped here."""
    visit, lookups, characters = GrammarVisitor.visitInterpolation, 0, 0

    def counted(self: GrammarVisitor, ctx: Any) -> Any:
        nonlocal lookups, characters
        value = visit(self, ctx)
        lookups, characters = lookups + 1, characters + len(str(value))
        if lookups > MAX_LOOKUPS or characters > MAX_CHARACTERS:
            raise ConfigError(
                f"the config's interpolations take more than {MAX_LOOKUPS} look-ups or give more than "
                f"{MAX_CHARACTERS // 2**20} MiB of text, the limit. Write values out"
            )
        return value

    GrammarVisitor.visitInterpolation = counted  # type: ignore[method-assign]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True, enum_to_str=True)
    return value


def _of_hydra(path: str, *, _root_: DictConfig) -> Any:
    """Hydra's own resolver gives None for what it lacks."""
    value = OmegaConf.select(_root_, f"hydra.{path}", default=_ABSENT)
    if value is _ABSENT:
        raise ConfigError(
            f"${{hydra:{path}}} has no value in this job. `launch --cfg hydra` lists those that do; the job's own "
            "folder is ${hydra:runtime.output_dir}"
        )
    return value


def _env(name: str, *default: Any) -> Any:
    environment.note(name)
    _variables_read.add(name)
    return oc.env(name, *default)


def _create(value: Any, *, _parent_: BaseContainer) -> Any:
    """This resolver reads text as YAML, whose aliases no limit here would see."""
    if isinstance(value, str) and re.search(r"&[\w-]", value) and "*" in value:
        raise ConfigError("oc.create is given YAML with aliases. Write values out")
    return oc.create(value, _parent_)
