"""Which tests are too slow for every run, as tiers.toml lists them."""

import re
import tomllib
from pathlib import Path

TIERS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_PATTERNS = {
    tier: [re.compile(re.escape(f"tests/{entry}").replace(r"\*", ".*")) for entry in entries]
    for tier, entries in TIERS.items()
}


def tier_of(test_id):
    """The marker that the list gives it, if any."""
    return next((tier for tier in ("long", "slow") if any(p.match(test_id) for p in _PATTERNS[tier])), None)
