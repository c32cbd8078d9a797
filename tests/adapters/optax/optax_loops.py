"""One training run in each library, as its users write it.

As a script, it makes the runs on four devices with sharded parameters.
"""

import functools
import tempfile

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import typedopt as to
from typedopt.adapters.optax import as_optax

X = np.random.default_rng(0).standard_normal((16, 8), np.float32)
Y = 3 * np.sin(X[:, :4])
STEPS = 8

CLIPPED = to.ClipByGlobalNorm(
    to.AdamW(
        lr=to.schedules.Cosine(0.05, steps=10),
        weight_decay=0.5,
        exclude_from_weight_decay=["bias$"],
    ),
    1.0,
    eps=0,
)
THEIRS = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(
        optax.cosine_decay_schedule(0.05, 10),
        weight_decay=0.5,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    ),
)


def loss_of(outputs):
    return jnp.mean((outputs - Y) ** 2)


def linen(tx, place=lambda tree: tree):
    model = nn.Sequential([nn.Dense(12), nn.tanh, nn.Dense(4)])
    params = place(model.init(jax.random.key(0), X)["params"])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def step(state):
        grads = jax.grad(lambda params: loss_of(state.apply_fn({"params": params}, X)))(
            state.params
        )
        return state.apply_gradients(grads=grads)

    for _ in range(STEPS):
        state = step(state)
    return state.opt_state, state.params


def flax_nnx(tx, place=lambda tree: tree):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 12, rngs=rngs), jnp.tanh, nnx.Linear(12, 4, rngs=rngs))
    nnx.update(model, place(nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss_of(model(X)))(model))

    for _ in range(STEPS):
        step(model, optimizer)
    return optimizer.opt_state, nnx.state(model, nnx.Param)


def equinox(tx, place=lambda tree: tree):
    arrays, rest = eqx.partition(
        eqx.nn.MLP(8, 4, 12, 1, jnp.tanh, key=jax.random.key(0)), eqx.is_array
    )
    model = eqx.combine(place(arrays), rest)
    opt_state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, opt_state):
        grads = eqx.filter_grad(lambda model: loss_of(jax.vmap(model)(X)))(model)
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state

    for _ in range(STEPS):
        model, opt_state = step(model, opt_state)
    return opt_state, eqx.filter(model, eqx.is_array)


LIBRARIES = [linen, flax_nnx, equinox]


def assert_close(found, expected, atol=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), found, expected)


def assert_sharded_alike(found, expected):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.sharding, b.sharding)


def check_libraries_on_a_mesh():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    for train in LIBRARIES:
        state, params = train(
            as_optax(CLIPPED),
            lambda tree: jax.device_put(tree, NamedSharding(mesh, PartitionSpec("x"))),
        )
        assert_close(params, train(THEIRS)[1])
        assert not any(leaf.is_fully_replicated for leaf in jax.tree.leaves(state.inner.m))


def check_shardings(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    opt = to.MovingAverage(
        to.ClipByGlobalNorm(to.MultiOptimizer({"^w": to.Muon(), "^f": to.Adafactor()}, to.NAdam()))
    )
    whole = {"w": X, "factored": X[:8], "half": X[0].astype("bfloat16"), "gain": X[1]}
    specs = {"w": ("x", "y"), "factored": ("y",), "half": ("x",), "gain": ()}
    params = {
        n: jax.device_put(whole[n], NamedSharding(mesh, PartitionSpec(*specs[n]))) for n in whole
    }
    grads = to.Grad(params | {"gain": jax.device_put(X[1], params["half"].sharding)})
    state = jax.jit(opt.init)(params)
    assert_sharded_alike(state.average, params)
    assert_sharded_alike(state, opt.init(params))

    @jax.jit
    def scanned(grads, *carried):
        return jax.lax.scan(lambda each, _: (opt.update(grads, *each), None), carried, length=1)[0]

    one = jax.tree.map(jnp.asarray, whole)
    expected = opt.update(to.Grad(one), opt.init(one), one)[1]
    for update in (opt.update, scanned):
        # Under `jit` with automatic axes, XLA shards a replicated array as its gradient is.
        given = to.Grad(params) if update is scanned and kind is AxisType.Auto else grads
        new = update(given, state, params)
        assert_sharded_alike(new, (state, params))
        assert_close(new[1]["w"], expected["w"])


def check_annotated_parameters():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    opt = to.ClipByNorm(to.MultiOptimizer({"bias": to.SGD(momentum=0.5)}, to.Adafactor()))
    with jax.set_mesh(mesh), tempfile.TemporaryDirectory() as folder:
        sharded = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
        model = nnx.Linear(8, 4, kernel_init=sharded, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, as_optax(opt), wrt=nnx.Param)
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(
            model, optimizer
        )
        run = nnx.as_pure((optimizer.opt_state, nnx.state(model)))
        to.save(f"{folder}/run", opt, *run)
        assert_sharded_alike(
            to.load(f"{folder}/run", opt, jax.eval_shape(lambda x: x, run[1]))[1], run[1]
        )
        assert (run[0].step, run[1]["kernel"].sharding.spec) == (1, PartitionSpec(None, "x"))
    boxed = {"bias": nn.Partitioned(X[0], ("x",))}
    specs = nn.get_partition_spec(as_optax(to.ClipByNorm(to.Adam())).init(boxed))
    assert (specs.inner.m["bias"], specs.grad_norm["bias"]) == (PartitionSpec("x"), PartitionSpec())


def check_a_whole_run_on_each_device():
    def run(tx, params):
        def step(carried, _):
            updates, state = tx.update(carried[1], *carried)
            return (state, optax.apply_updates(carried[1], updates)), None

        return jax.lax.scan(step, (tx.init(params), params), length=3)[0][1]

    mesh, rows = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec("x")
    for opt in (
        to.MovingAverage(to.ClipByGlobalNorm(to.AdamW(lr=0.1))),
        to.SkipNonFinite(to.ClipByNorm(to.ScheduleFreeAdamW(lr=0.1))),
        to.Accumulate(to.SOAP(lr=0.1), 2),
    ):
        alone = functools.partial(run, as_optax(opt))
        found = jax.jit(jax.shard_map(alone, mesh=mesh, in_specs=rows, out_specs=rows))(X)
        assert_close(jnp.split(found, 4)[1], alone(jnp.split(X, 4)[1]))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    check_a_whole_run_on_each_device()
    check_annotated_parameters()
    check_shardings(AxisType.Explicit)
    check_shardings(AxisType.Auto)
    check_libraries_on_a_mesh()
