"""An editable install finds a folder that a wheel would leave out."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for top in ("engine", "launcher") for file in (ROOT / top).rglob("*.py")}
    assert {".".join(("tightfit", *folder.parts)) for folder in folders} | {"tightfit.conf"} == set(listed)
