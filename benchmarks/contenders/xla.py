"""Optax under `jax.jit`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import Contender, Run
from benchmarks.workloads import Problem

# XLA compiles every leaf's update separately.
_MOST_LEAVES = 1000


def jitted(
    optimizer: optax.GradientTransformation, *, donate: bool = True, decay: float | None = None
) -> Contender:
    """Step in one compiled call, which with `decay` also updates a moving average."""

    def update(carried: tuple, grads: list) -> tuple:
        params, average, state = carried
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        if decay is not None:
            average = optax.incremental_update(params, average, 1 - decay)
        return params, average, state

    def start(problem: Problem) -> Run | None:
        if len(problem.params) > _MOST_LEAVES:
            return None
        # Lists, since JAX would sort a dict's keys in every call.
        params = [jnp.array(leaf) for leaf in problem.params.values()]
        average = [] if decay is None else [jnp.array(leaf) for leaf in params]
        carried, grads = (params, average, optimizer.init(params)), []
        compiled = jax.jit(update, donate_argnums=(0,) if donate else ())

        def reload() -> None:
            grads[:] = map(jnp.array, problem.grads.values())

        def step() -> None:
            nonlocal carried
            carried = compiled(carried, grads)

        def result() -> Iterator[jax.Array]:
            # Copies, since a buffer that NumPy has seen can no longer be donated.
            return map(jnp.array, carried[0] + carried[1])

        return Run(step, result, lambda: jax.block_until_ready(carried), reload)

    return start
