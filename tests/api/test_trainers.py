"""The examples in examples/own_script, against the real libraries."""

import contextlib
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from tightfit.engine.runtime.follower import Follower

EXAMPLES = Path(__file__).parents[2] / "examples" / "own_script"


@pytest.mark.parametrize("library", ["trainer", "lightning", "accelerate"])
def test_an_example_keeps_its_result_and_follows_a_plan(library, tmp_path):
    main = runpy.run_path(str(EXAMPLES / f"with_{library}.py"))["main"]
    kept, end_pass = [], Follower.end_pass

    def noting(follower):
        end_pass(follower)
        kept.append(follower.has_kept_to_plan)

    with mock.patch.dict(os.environ):  # The libraries leave their settings there.
        with mock.patch.object(Follower, "end_pass", noting):
            got = main("50%", str(tmp_path))
        with mock.patch.dict(main.__globals__, fit=lambda model, budget: contextlib.nullcontext()):
            expected = main("50%", str(tmp_path))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert len(kept) >= 4 and all(kept)
