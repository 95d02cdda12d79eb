"""Two slices sum their gradients. Each is a `jax.distributed` job, with a model sharded over it.

ringfold run -n 4 examples/two_slices.py

On TPUs, each host calls `jax.distributed.initialize()` with no arguments instead of `form_slice`.
"""

import socket

import digits
import jax
import optax

import ringfold
import ringfold.jax

PROCESSES_IN_A_SLICE = 2


def form_slice(world: ringfold.Group) -> None:
    """Stands in for a slice of two hosts, with two CPU devices each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    index = world.rank % PROCESSES_IN_A_SLICE
    address = f"127.0.0.1:{world.all_gather_object(port)[world.rank - index]}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        PROCESSES_IN_A_SLICE,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


with ringfold.attach() as world:
    form_slice(world)
    # Each process meets the one that holds the same shards in the other slice.
    slices = world.split(jax.process_index())
    assert slices is not None
    optimizer = ringfold.jax.average_gradients(slices, optax.sgd(0.1, momentum=0.9))
    mesh = jax.make_mesh((jax.device_count(),), ("model",), (jax.sharding.AxisType.Auto,))

    @jax.jit
    def train(params: digits.Params, state: optax.OptState, batch: tuple) -> tuple:
        grads = jax.grad(lambda params: slices.size * digits.loss(params, *batch))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    params = jax.jit(digits.init, out_shardings=jax.NamedSharding(mesh, jax.P("model")))()
    state = optimizer.init(params)
    for step in range(100):
        params, state = train(params, state, digits.batch(step, slices.rank, slices.size))
    whole = jax.jit(lambda params: params, out_shardings=jax.NamedSharding(mesh, jax.P()))(params)
    print(digits.report(jax.device_get(whole)))
