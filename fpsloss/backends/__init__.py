"""Finds the backends, loading each on first use, and picks one for a device."""

import functools
import importlib
import warnings
from typing import NamedTuple

import torch

from fpsloss.backends.contract import Backend, Problem

_MODULES = {"cpu": "cpu", "triton": "triton", "cuda": "cuda", "torch": "tiled"}
NAMES = tuple(_MODULES)
# device type -> the backends written for it, the preferred one first
_NATIVE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
# `auto` passes these over until they have passed `make gpu-check` on real hardware.
_ON_REQUEST = ("cuda",)


@functools.cache
def load(name: str) -> Backend | str:
    """The backend, or the reason that this installation lacks it."""
    try:
        backend: Backend = importlib.import_module(f"{__name__}.{_MODULES[name]}").BACKEND
    except ImportError as error:
        return f"it is not built or installed ({error})"
    return backend


def refusal(name: str, device: torch.device) -> str | None:
    backend = load(name)
    return backend if isinstance(backend, str) else backend.refusal(device)


class Choice(NamedTuple):
    names: tuple[str, ...]  # the first of these that takes a problem runs it
    reason: str
    degraded: bool = False  # no native backend of the device can run

    @property
    def name(self) -> str:
        return self.names[0]


def auto(device: torch.device) -> Choice:
    native = [name for name in _NATIVE.get(device.type, ()) if name not in _ON_REQUEST]
    if not native:
        return Choice(("torch",), f"there is no native kernel for {device.type} tensors")
    if usable := [name for name in native if not refusal(name, device)]:
        return Choice((*usable, "torch"), f"it is the native kernel for {device.type} tensors")
    reasons = (f"the {name} backend cannot run: {refusal(name, device)}" for name in native)
    return Choice(("torch",), "; ".join(reasons), degraded=True)


@functools.cache
def resolve(name: str, device: torch.device) -> list[Backend]:
    """The backends to try, in order. Raises if a named one cannot run on the device."""
    names: tuple[str, ...] = (name,)
    if name == "auto":
        names, why, degraded = auto(device)
        if degraded:  # once, as this function is cached
            warnings.warn(f"fpsloss uses its slower torch backend, because {why}", stacklevel=2)
    elif reason := refusal(name, device):
        raise RuntimeError(f"backend={name!r} cannot run on {device} tensors: {reason}")
    return [backend for backend in map(load, names) if isinstance(backend, Backend)]


def select(name: str, problem: Problem) -> Backend:
    """The first of `resolve`'s backends that takes the problem."""
    for backend in resolve(name, problem.query.device):
        if not (reason := backend.limit(problem)):
            return backend
    raise ValueError(f"backend={name!r} cannot run this problem: {reason}")
