"""An entry that names no test any more would let a slow one back into every run."""

from pathlib import Path

import tiers


def test_each_entry_names_a_test():
    def exists(entry):
        file, _, test = entry.partition("::")
        path, start = Path(__file__).parent / file, test.partition("[")[0].partition("*")[0]
        return path.exists() and (not test or f"def {start}" in path.read_text())

    assert [entry for entries in tiers.TIERS.values() for entry in entries if not exists(entry)] == []
