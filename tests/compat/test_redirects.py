"""A function in C that is redirected is still the same object to whoever holds it."""

import copy
import gc
import math
import pickle
import weakref
from collections import deque
from contextlib import nullcontext

import numpy as np
import pytest

from tightfit.engine.compat.redirects import redirected

CALLS = {
    "one argument": (math.sqrt, lambda sqrt=math.sqrt: sqrt(4.0), 2.0),
    "several": (math.hypot, lambda: math.hypot(*(3.0, 4.0)), 5.0),
    "keywords": (math.isclose, lambda: math.isclose(1.0, 1.1, rel_tol=0.5), True),
    "method": (deque.count, lambda: deque("aba").count("a"), 2),
    "cython": (np.random.Generator.integers, lambda: np.random.default_rng(0).integers(1), 0),
}


@pytest.mark.parametrize(("function", "call", "result"), CALLS.values(), ids=CALLS)
def test_calls_are_heard_in_the_block_only_also_from_code_that_python_has_specialized(function, call, result):
    def wrap(own):
        return lambda *args, **kwargs: heard.append(args) or own(*args, **kwargs)

    heard, kind, counts = [], type(function), []
    for is_redirected in (False, True, False, True, False):
        with redirected(function, wrap) if is_redirected else nullcontext():
            assert all(call() == result for _ in range(100))
            gc.collect(0)
        counts.append(len(heard))
    assert counts == [0, 100, 100, 200, 200] and type(function) is kind


def test_it_can_still_be_looked_up_pickled_and_copied():
    names, reference, doc = {math.sqrt: "root"}, weakref.ref(math.sqrt), math.sqrt.__doc__
    with pytest.raises(ValueError), redirected(math.sqrt, lambda own: lambda x: own(x)):
        assert (names[math.sqrt], math.sqrt.__doc__, math.sqrt.__module__) == ("root", doc, "math")
        assert pickle.loads(pickle.dumps(math.sqrt)) is copy.deepcopy(math.sqrt) is reference()
        math.sqrt(-1.0)
    assert type(math.sqrt) is type(len)
