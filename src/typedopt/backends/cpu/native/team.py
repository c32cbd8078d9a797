"""Sweep on the OpenMP threads of the arrays' own library.

In a training loop they are still spinning after the backward pass, so threads of our own
would have to compete with them for the cores.
"""

from __future__ import annotations

from typedopt.backends.cpu.native.primitives import call, record_at
from typedopt.backends.cpu.records import Plan

_plan_at = record_at(Plan)


def launch(address: int, _: int) -> int:
    """Start the whole team: asking for fewer threads would make OpenMP end the others."""
    plan = _plan_at(address, 0)
    call(plan.parallel, plan.member, address, 0, 0)
    return 0


def member(address: int) -> int:
    """Be one thread of the team."""
    plan = _plan_at(address, 0)
    thread = call(plan.thread_number) & 0xFFFFFFFF
    if thread < plan.threads:
        call(plan.work, address, thread)
    return 0
