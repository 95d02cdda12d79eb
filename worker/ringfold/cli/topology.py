"""`ringfold topology`."""

import json
from typing import Annotated

import typer

from ringfold.cli import options

app = typer.Typer(help="Look at TPU topologies.", rich_markup_mode=None)

Source = Annotated[
    str, typer.Argument(metavar="FILE_OR_SLICE", help="A topology file, or a slice such as v4-128.")
]


@app.command()
def show(
    source: Source, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Print a topology, and the order in which rings visit its tasks."""
    from ringfold_server.planning.tour import task_order

    topology = options.topology(source)
    order, coordinates = task_order(topology), topology.device_coordinates.tolist()
    if as_json:
        described = {
            "mesh_shape": topology.mesh_shape.tolist(),
            "num_tasks": topology.num_tasks,
            "devices_per_task": topology.devices_per_task,
            "device_coordinates": coordinates,
            "missing_devices": topology.missing_devices.tolist(),
            "task_order": order,
        }
        print(json.dumps(described))
        return
    print(f"mesh        {' x '.join(map(str, topology.mesh_shape))}")
    print(f"tasks       {topology.num_tasks}, with {topology.devices_per_task} devices each")
    print(f"empty       {len(topology.missing_devices)} positions")
    print(f"task order  {' '.join(map(str, order))}")
    for task, devices in enumerate(coordinates):
        places = " ".join(f"({','.join(map(str, device))})" for device in devices)
        print(f"task {task:<6} {places}")
