"""Ordinary training: nothing leaves the device."""

from ..residency.plan import Plan
from .problem import Problem, Room


def plan(problem: Problem, room: Room) -> Plan:
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    return Plan("none", lines=["Everything stays on the device."])
