"""Score choices that are made by hand with the model that the asyn solver uses."""

import math

import numpy as np

from tightfit.engine.planning.region.simulator import Traffic
from tightfit.engine.planning.region.timeline import Timeline


def simulate_asyn(problem, choices, limit=math.inf):
    traffic = Traffic(Timeline(problem), np.array([choice.need_offload for choice in choices]))
    backward_of, prefetches = traffic.timeline.backward_of, {}
    for host, choice in enumerate(choices):
        if choice.forward_prefetch is not None:
            prefetches[host] = choice.forward_prefetch
        if choice.backward_prefetch is not None:
            prefetches[backward_of(host)] = backward_of(choice.backward_prefetch)
    return traffic.plan(prefetches, *traffic.overlapped(prefetches, limit))
