"""Watches the optimizers' steps, for what would make the workers diverge without an error."""

import contextlib
import copy
import functools
import gc
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ringfold.torch.training.buckets import Slot


class Optimizers:
    """`given` is all that the script passed to `Elastic`."""

    def __init__(self, given: Sequence[Any], slots: Sequence[Slot]) -> None:
        self.given = [each for each in given if isinstance(each, Optimizer)]
        self._slots = {id(slot.parameter): slot for slot in slots}
        plain = torch.nn.Module, torch.Tensor, dict, Optimizer, GradScaler
        others = [each for each in given if not isinstance(each, plain)]
        self._scalers = [each for each in given if isinstance(each, GradScaler)]
        self._schedulers = [each for each in others if isinstance(each, LRScheduler)]
        # An object of the script's own may hold optimizers and schedulers, and save them.
        self._has_wrapper = len(others) > len(self._schedulers)
        self._last_rates: dict[Optimizer, list[Any]] = {}
        self._searched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def settings_digest(self) -> int:
        groups = (group for optimizer in self.given for group in optimizer.param_groups)
        return zlib.crc32(repr([float(group.get("lr") or 0) for group in groups]).encode())

    def hold_schedules(self) -> Callable[[], None]:
        groups = [group for optimizer in self.given for group in optimizer.param_groups]
        # A scheduler changes a rate in place if that is a tensor.
        settings = [copy.deepcopy({k: v for k, v in g.items() if k != "params"}) for g in groups]
        states = [copy.deepcopy(each.state_dict()) for each in self._schedulers]

        def go_back() -> None:
            for scheduler, state in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(copy.deepcopy(state))
            for group, its_settings in zip(groups, settings, strict=True):
                group.update(copy.deepcopy(its_settings))

        return go_back if self._schedulers else lambda: None

    @contextlib.contextmanager
    def stopping_schedules(self) -> Iterator[None]:
        """The rates go back to those of the last update, since a schedule may have ended at 0."""
        with contextlib.ExitStack() as held:
            for group in (group for each in self._last_rates for group in each.param_groups):
                held.callback(group.update, lr=group.get("lr"))
            for scheduler in self._schedulers:
                # An attribute of its own would turn up in its state dict.
                held.callback(setattr, scheduler, "__class__", kind := type(scheduler))
                scheduler.__class__ = type(kind.__name__, (kind,), {"step": lambda *_, **__: None})
            for optimizer, rates in self._last_rates.items():
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group["lr"] = rate
            yield

    @contextlib.contextmanager
    def ignoring_known_groups(self) -> Iterator[None]:
        """A script that thaws layers adds their group again, which torch would refuse."""

        def add_unless_known(optimizer: Optimizer, group: dict[str, Any]) -> None:
            given = group["params"]
            group["params"] = given = [given] if isinstance(given, torch.Tensor) else list(given)
            known = {
                id(parameter) for each in optimizer.param_groups for parameter in each["params"]
            }
            if not known.issuperset(map(id, given)):
                type(optimizer).add_param_group(optimizer, group)

        with contextlib.ExitStack() as held:
            for optimizer in self.given:
                vars(optimizer)["add_param_group"] = functools.partial(add_unless_known, optimizer)
                held.callback(vars(optimizer).pop, "add_param_group")
            yield

    @contextlib.contextmanager
    def watched(
        self, is_in_a_step: Callable[[], bool], mean_of_shares: Callable[[Any], Any]
    ) -> Iterator[None]:
        """torch offers only hooks for all optimizers, which is how those left out are seen too."""

        def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if not isinstance(optimizer, torch.optim.LBFGS) or not self._slots_of(optimizer):
                return None
            # It decides by the loss, so all must see the same one.
            closure = kwargs.get("closure") or args[1]
            return (optimizer,), {"closure": lambda: mean_of_shares(closure())}

        def after(optimizer: Optimizer, *_: Any) -> None:
            if is_in_a_step() and (slots := self._slots_of(optimizer)):
                self._check(optimizer, slots)
                for slot in slots:
                    slot.is_spent = True
                if self._schedulers and optimizer in self.given:
                    rates = [copy.deepcopy(group.get("lr")) for group in optimizer.param_groups]
                    self._last_rates[optimizer] = rates

        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(before)),
            register_optimizer_step_post_hook(torch.compiler.disable(after)),
        ):
            yield

    def _slots_of(self, optimizer: Optimizer) -> list[Slot]:
        ids = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        return list(filter(None, map(self._slots.get, ids)))

    def _check(self, optimizer: Optimizer, slots: Sequence[Slot]) -> None:
        name = type(optimizer).__name__
        if any(slot.is_new for slot in slots):
            raise RuntimeError(
                f"{name} has stepped with gradients that were not averaged, so the workers' models "
                "would part. Step it after the loop over the step's micro-batches, and not after "
                "a backward pass under no_sync()"
            )
        if self._has_wrapper:
            return
        if optimizer not in self.given and any(optimizer.state.values()):
            covered = {slot for each in self.given for slot in self._slots_of(each)}
            if not covered.issuperset(slots):
                raise ValueError(
                    f"the optimizer {name} was not passed to Elastic, so a joiner or a resumed job "
                    "would start without its state"
                )
        if optimizer not in self._searched:
            self._searched.add(optimizer)
            if self._left_out(optimizer):
                gc.collect()  # It may only be one that the script has dropped.
            if what := self._left_out(optimizer):
                raise ValueError(
                    f"{what} was not passed to Elastic, so a joiner or a resumed job would start "
                    "without its state"
                )

    def _left_out(self, optimizer: Optimizer) -> str | None:
        """An optimizer knows neither its schedulers nor its scaler, so this searches the heap."""
        passed = list(self._schedulers)
        for scheduler in passed:  # A chain of schedulers saves those that it is made of.
            passed += getattr(scheduler, "_schedulers", ())
        # A scaler refers to its class, and a scheduler, or its dict, to the optimizer.
        holders = gc.get_referrers(optimizer, GradScaler, *GradScaler.__subclasses__())
        holders += gc.get_referrers(*(x for x in holders if type(x) is dict and "optimizer" in x))
        for each in holders:
            # Unlike `isinstance`, this asks nothing of a lazy module or a dead proxy.
            if issubclass(kind := type(each), LRScheduler):
                if getattr(each, "optimizer", None) is optimizer and each not in passed:
                    return f"the scheduler {kind.__name__}"
            elif issubclass(kind, GradScaler):
                is_used = id(optimizer) in getattr(each, "_per_optimizer_states", ())
                if is_used and each not in self._scalers:
                    return "the GradScaler"
        return None
