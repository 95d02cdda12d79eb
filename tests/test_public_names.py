"""What users may rely on. Add few, and change one only with a step in docs/upgrading.md."""

import inspect
import re
from importlib import import_module
from importlib.util import find_spec

import typer

from ringfold.cli import app
from ringfold_protos.v1 import coordinator_pb2
from tests.support import ROOT


def signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def own_members(value):
    """Not those that a class has from, or overrides in, a framework's."""
    bases = getattr(value, "__mro__", ())
    ours = [base for base in bases if base.__module__.startswith("ringfold")]
    theirs = {name for base in bases if base not in ours for name in dir(base)}
    return {name for base in ours for name in vars(base)} - theirs


def python_names(module):
    for name in import_module(module).__all__:
        value = getattr(import_module(module), name)
        is_made_by_ringfold = name in ("Group", "Handle", "Step")
        yield f"{module}.{name}{'' if is_made_by_ringfold else signature(value)}"
        for member in own_members(value):
            if not member.startswith("_"):
                yield f"{module}.{name}.{member}{signature(getattr(value, member))}"


def flags(command, path):
    for parameter in command.params:
        if parameter.opts[0].startswith("-") and not parameter.hidden:
            yield f"{path} {' '.join(parameter.opts)}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{path} {name}")


def public_names(modules):
    sources = "".join(file.read_text() for file in (ROOT / "worker" / "ringfold").rglob("*.py"))
    return {
        *(name for module in modules for name in python_names(module)),
        *flags(typer.main.get_command(app), "ringfold"),
        *re.findall(r'"(RINGFOLD_[A-Z_]+)"', sources),
        *(m.full_name for m in coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].methods),
    } - {"ringfold.v1.Coordinator.Attach"}


def test_the_public_names_are_those_that_are_pinned():
    pinned = set((ROOT / "tests" / "data" / "public_names.txt").read_text().splitlines())
    modules = ["ringfold", "ringfold.jax"]
    for framework in ("torch", "transformers", "lightning", "accelerate"):
        if find_spec(framework) is None:
            pinned = {name for name in pinned if not name.startswith(f"ringfold.{framework}")}
        else:
            modules.append(f"ringfold.{framework}")
    assert public_names(modules) == pinned
