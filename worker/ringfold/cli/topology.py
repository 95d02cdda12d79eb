"""`ringfold topology`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated
from xml.etree.ElementTree import tostring

import typer

from ringfold.cli import options
from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_SUBCHUNKS
from ringfold_protos.permutations import ring_orders
from ringfold_protos.topology.files import Form, written

_MOST_SHAPES = 2**17
_FORM_OF_SUFFIX = {
    **dict.fromkeys((".pb", ".binpb", ".bin"), Form.BINARY),
    **dict.fromkeys((".pbtxt", ".txtpb", ".textproto", ".txt"), Form.TEXT),
    **dict.fromkeys((".b64", ".base64"), Form.BASE64),
    ".json": Form.JSON,
    ".hex": Form.HEX,
}

app = typer.Typer(help="Look at TPU topologies.", rich_markup_mode=None)

Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE_OR_SLICE", help="A topology file, or a slice such as v4-128 or v5p-2x2x4."
    ),
]
Output = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FILE", help="Write here, not to standard output."),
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


@app.command()
def convert(
    source: Source,
    to: Annotated[
        Form | None, typer.Option(help="By default, what the output's extension suggests.")
    ] = None,
    output: Output = None,
) -> None:
    """Write a topology in another form."""
    form = to or _FORM_OF_SUFFIX.get(output.suffix.lower() if output else "")
    if form is None:
        raise typer.BadParameter(f"name a form with --to: {', '.join(Form)}")
    if form is Form.BINARY and output is None and sys.stdout.isatty():
        raise typer.BadParameter("the binary form would garble the terminal: give --output")
    _write(written(options.topology(source).serialized(), form), output)


@app.command()
def plot(
    source: Source,
    subchunks: Annotated[
        int, typer.Option(min=1, max=MAX_SUBCHUNKS, help="How many rings to draw.")
    ] = 1,
    output: Output = None,
) -> None:
    """Draw a topology and its rings as SVG. Each device shows its task's index."""
    from ringfold_server.planning.tour import task_order
    from ringfold_server.web.drawing import Mark, draw

    topology = options.topology(source)
    width = topology.devices_per_task
    if subchunks > width:
        raise typer.BadParameter(f"--subchunks is {subchunks}, but a task has {width} devices")
    if int(topology.mesh_shape.prod()) * (1 + subchunks) > _MOST_SHAPES:
        raise RingfoldError(
            f"the plot would be over its limit of {_MOST_SHAPES} devices and arrows"
        )
    marks = {
        task * width + ordinal: Mark(str(task), f"task {task}, device {ordinal}, at {place}")
        for task, places in enumerate(topology.device_coordinates.tolist())
        for ordinal, place in enumerate(places)
    }
    rings = ring_orders(task_order(topology), subchunks, range(width))
    _write(tostring(draw(topology, rings, marks), "utf-8") + b"\n", output)


def _write(content: bytes, output: Path | None) -> None:
    if output is None:
        sys.stdout.buffer.write(content)
        return
    try:
        Path(os.path.expanduser(output)).write_bytes(content)
    except OSError as error:
        raise RingfoldError(f"cannot write {output}: {error.strerror}") from None
