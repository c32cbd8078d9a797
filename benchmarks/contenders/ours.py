"""typedopt on NumPy arrays, through its public calls."""

import functools

import typedopt as to
from benchmarks.harness import Contender, Run
from benchmarks.workloads import Problem


def inplace(optimizer: to.Optimizer, *, averaged: bool = False) -> Contender:
    """Step with `update_inplace`. If `averaged`, the result includes `eval_params`."""

    def start(problem: Problem) -> Run:
        params = problem.copy_params()
        state = optimizer.init(params)

        def result() -> list:
            average = optimizer.eval_params(state, params) if averaged else {}
            return [*params.values(), *average.values()]

        grads = to.Grad(problem.grads)
        return Run(functools.partial(optimizer.update_inplace, grads, state, params), result)

    return start


def pure(optimizer: to.Optimizer) -> Contender:
    """Step with `update`, which returns new arrays."""

    def start(problem: Problem) -> Run:
        grads, params = to.Grad(problem.grads), problem.params
        state = optimizer.init(params)

        def step() -> None:
            nonlocal state, params
            state, params = optimizer.update(grads, state, params)

        return Run(step, lambda: params.values())

    return start
