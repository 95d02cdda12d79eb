"""What the tests of jitted calls share: each collective's counterpart, and the transformations."""

import os

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

import ringfold.jax as rj
from ringfold.jax import lowering, primitive

PAIRS = [(0, 2), (2, 1)]


def with_devices(count):
    return {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"}


def choose_way(_, way):
    if way == "on one core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if way == "through host memory":  # As on a GPU or a TPU.
        rule = lowering.through_host
        mlir.register_lowering(primitive.collective_p, rule, platform="cpu", cacheable=False)


def lax_broadcast(x):
    return lax.psum(jnp.where(lax.axis_index("i") == 1, x, 0), "i")


COUNTERPARTS = {
    "sum": (rj.all_reduce, lambda x: lax.psum(x, "i")),
    "mean": (lambda x, g: rj.all_reduce(x, g, "mean"), lambda x: lax.pmean(x, "i")),
    "reduce_scatter": (rj.reduce_scatter, lambda x: lax.psum_scatter(x, "i", tiled=True)),
    "all_gather": (rj.all_gather, lambda x: lax.all_gather(x, "i")),
    "concat": (
        lambda x, g: rj.all_gather(x, g, concat=True),
        lambda x: lax.all_gather(x, "i", tiled=True),
    ),
    "broadcast": (lambda x, g: rj.broadcast(x, g, root=1), lax_broadcast),
    "all_to_all": (rj.all_to_all, lambda x: lax.all_to_all(x, "i", 0, 0)),
    "ppermute": (lambda x, g: rj.ppermute(x, g, PAIRS), lambda x: lax.ppermute(x, "i", PAIRS)),
}


def loss_of(collective):
    def loss(x):
        y = collective(x)
        ramp = jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5
        return (y * y * ramp).sum()

    return loss


TRANSFORMATIONS = {
    "value": lambda f, x: f(x),
    "grad": lambda f, x: jax.grad(loss_of(f))(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (2 * x + 1,))[1],
    "second": lambda f, x: jax.grad(lambda x: (jax.grad(loss_of(f))(x) * x).sum())(x),
    "remat": lambda f, x: jax.grad(jax.checkpoint(loss_of(f)))(x),
    "vmap": lambda f, x: jax.vmap(f, in_axes=1)(jnp.stack([x, x + 1], axis=1)),
    "scan": lambda f, x: jax.grad(loss_of(lambda x: lax.map(f, jnp.stack([x, 2 * x]))))(x),
}
