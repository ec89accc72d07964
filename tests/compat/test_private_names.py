"""Only engine/compat/ names anything private in torch or transformers, so a new release is a search through it alone.

Run as a script, this prints the names that are out of place.
"""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
FOLDERS = ("engine", "launcher", "benchmarks", "examples")
LIBRARIES = {"torch", "torchvision", "torchao", "transformers", "peft"}
# Public parts of Python that only look private.
STANDARD = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


@cache
def known_names():
    """The private attributes of the objects that we handle most. Ours may be called the same, but only on ``self``."""
    weight = torch.nn.Parameter(torch.ones(1))
    objects = weight, weight.untyped_storage(), torch.nn.Module(), torch.optim.SGD([weight]), torch.ops.aten.mm.default
    return {name for item in objects for name in dir(item) if is_private(name)}


def is_private_text(text):
    """A dotted path, an attribute's name, or an operator's."""
    if not re.fullmatch(r"[\w.:]+", text):
        return False
    first, *others = re.split(r"[.:]+", text)
    if first in LIBRARIES or first == "aten":
        return any(map(is_private, others))
    return is_private(first) and (first in known_names() or hasattr(torch.ops.aten, first))


class Scan(ast.NodeVisitor):
    def __init__(self, tree, is_engine, own):
        """The engine may use no private attribute but its folder's ``own``. Others may use Hydra's, or the engine's."""
        self.found, self._is_engine, self._own = [], is_engine, own
        self._imported, self._inherits = set(), False
        self.visit(tree)

    def visit_Import(self, node, module=None):
        for alias in node.names:
            parts = (f"{module}.{alias.name}" if module else alias.name).split(".")
            if parts[0] in LIBRARIES:
                self._imported.add(alias.asname or alias.name.partition(".")[0])
                self._note(node, ".".join(parts), any(map(is_private, parts)))

    def visit_ImportFrom(self, node):
        if not node.level:
            self.visit_Import(node, node.module)

    def visit_ClassDef(self, node):
        outer, self._inherits = self._inherits, any(root_of(base) in self._imported for base in node.bases)
        self.generic_visit(node)
        self._inherits = outer

    def visit_Attribute(self, node):
        name = node.attr
        if is_private(name) and name not in STANDARD:
            if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"):
                is_theirs = self._inherits and (name in known_names() or name not in self._own)
            else:
                is_foreign = self._is_engine and name not in self._own
                is_theirs = is_foreign or name in known_names() or root_of(node) in self._imported
            self._note(node, name, is_theirs)
        self.generic_visit(node)

    def visit_Call(self, node):
        if isinstance(node.func, ast.Name) and node.func.id.endswith("attr") and len(node.args) > 1:
            self._visit_name_in_text(node.args[1])
        self.generic_visit(node)

    def visit_Subscript(self, node):
        self._visit_name_in_text(node.slice)
        self.generic_visit(node)

    def visit_Constant(self, node):
        self._note(node, node.value, isinstance(node.value, str) and is_private_text(node.value))

    def _visit_name_in_text(self, node):
        name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        is_foreign = is_private(name) and not name.endswith("_") and name not in self._own | STANDARD
        self._note(node, name, self._is_engine and is_foreign)

    def _note(self, node, name, is_theirs):
        if is_theirs and (node.lineno, name) not in self.found:
            self.found.append((node.lineno, name))


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and root_of(node) == "self":
            yield node.attr


def out_of_place():
    files = (file.relative_to(ROOT) for folder in FOLDERS for file in sorted((ROOT / folder).rglob("*.py")))
    trees = {file: ast.parse((ROOT / file).read_bytes()) for file in files if file.parts[:2] != ("engine", "compat")}
    own = defaultdict(set)
    for file, tree in trees.items():
        own[file.parent].update(defined_in(tree))
    return [
        f"{file}:{line}: {name}"
        for file, tree in trees.items()
        for line, name in Scan(tree, file.parts[0] == "engine", own[file.parent]).found
    ]


def test_no_file_outside_compat_names_anything_private():
    assert out_of_place() == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("from torch.utils._pytree import tree_map", ["torch.utils._pytree.tree_map"]),
        ("from transformers.modeling_utils import _load", ["transformers.modeling_utils._load"]),
        ("import torch as t\nt._C.TensorBase", ["_C"]),
        ("tensor._version, model.a._modules, func._schema", ["_version", "_modules", "_schema"]),
        ("getattr(model, '_tied_weights_keys'), vars(o)['_opt_called']", ["_tied_weights_keys", "_opt_called"]),
        ("import_module('torch._dynamo'), {'_cudnn_rnn'}", ["torch._dynamo", "_cudnn_rnn"]),
        ("from torch import nn\nclass A(nn.Module):\n def f(self): self._buffers", ["_buffers"]),
        ("class A:\n def f(self, b): self._modules = self._x = b._x, b._replace(), b.__dict__, b['_target_']", []),
    ],
)
def test_the_scan_finds_each_way_to_name_one(source, names):
    tree = ast.parse(source)
    assert [name for _, name in Scan(tree, True, set(defined_in(tree))).found] == names


if __name__ == "__main__":
    print("\n".join(out_of_place()))
