"""The `backend` fixtures: one suite runs on every backend, strategy and instruction set."""

import os
import shutil
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from fpsloss import backends, fps_loss  # noqa: E402
from fpsloss.backends import contract  # noqa: E402

TRITON = "fpsloss.backends.triton"


class Target(NamedTuple):
    name: str
    device: torch.device

    def to(self, x):
        return x.to(self.device) if isinstance(x, torch.Tensor) else x

    def loss(self, query, doc, **options):
        """fps_loss on this backend, from and to CPU tensors."""
        moved = {key: self.to(value) for key, value in options.items()}
        return fps_loss(self.to(query), self.to(doc), backend=self.name, **moved).cpu()


def gpu(*params):
    return [pytest.param(param, marks=pytest.mark.gpu) for param in params]


# backend[@device][:variant]. "panel" takes Triton's large-D strategy at any D, "tight" has a
# workspace of a few rows, "rtx" a small card's configs, and "whole" so few processors that
# no sweep is split; the rest are instruction sets and threads.
MAIN = [
    "cpu",
    "torch",
    "triton",
    "triton:panel",
    "cuda",
    *gpu("torch@cuda", "triton@cuda", "triton@cuda:panel", "cuda@cuda"),
]
VARIANTS = [
    *(f"cpu:{v}" for v in ("baseline", "wide", "avx2", "avx512", "tight", "1", "5")),
    *("torch:tight", "triton:rtx", "triton:rtx:panel", "triton:panel:tight", "cuda:whole"),
    *gpu("triton@cuda:panel:tight"),
]


def _install_cuda(monkeypatch, device, processors):
    """Emulated on a CPU. A problem that the backend declares it cannot take skips the test."""
    if device.type == "cpu":
        import emulation

        emulation.install(monkeypatch, processors)
    backend = backends.load("cuda")
    if isinstance(backend, str):
        assert not shutil.which("nvcc"), backend
        pytest.skip(backend)
    limit = backend.limit
    monkeypatch.setattr(backend, "limit", lambda p: limit(p) and pytest.skip("past cuda's limits"))


def _target(spec, monkeypatch):
    where, *variants = spec.split(":")
    name, _, device = where.partition("@")
    device = torch.device(device or "cpu")
    if name == "triton":
        pytest.importorskip("triton")
        if device.type == "cpu" and HAS_GPU:
            pytest.skip("Triton runs on the GPU here, not in its interpreter")
        if device.type == "cpu":
            import interpreter

            interpreter.install(monkeypatch)
        if device.type == "cpu" and "rtx" not in variants:
            # The interpreter's time goes by programs, so it gets fewer and larger ones.
            monkeypatch.setattr(f"{TRITON}.config.ROW_TILE", (128, 1 << 15))
            monkeypatch.setattr(f"{TRITON}.steps.RESCALE_ROWS", 128)
    if name == "cuda":
        _install_cuda(monkeypatch, device, 1 if "whole" in variants else 132)
    if name != "cpu":  # as on a GPU
        monkeypatch.setattr("fpsloss.losses.linear._kernel", lambda *_: None)
    threads = torch.get_num_threads()
    for variant in variants:
        if variant == "panel":
            monkeypatch.setattr(f"{TRITON}.formats.streams", lambda *_: False)
        elif variant == "rtx":
            from fpsloss.backends.triton.config import Card

            monkeypatch.setattr(f"{TRITON}.config.card", lambda _: Card(86, 4))
        elif variant == "tight":
            monkeypatch.setattr(contract, "WORKSPACE_BYTES", 40_000)
        elif variant.isdigit():
            torch.set_num_threads(int(variant))
        elif name == "cpu":
            from fpsloss._cpu import INSTRUCTION_SETS

            if variant not in INSTRUCTION_SETS:
                pytest.skip(f"this CPU has no {variant}")
            monkeypatch.setattr(backends.load("cpu"), "instruction_set", variant)
    # This fills torch.empty with NaN, so that a kernel that reads unwritten memory fails.
    torch.use_deterministic_algorithms(device.type == "cpu")
    yield Target(name, device)
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.fixture(params=MAIN)
def backend(request, monkeypatch):
    yield from _target(request.param, monkeypatch)


@pytest.fixture(params=MAIN + VARIANTS)
def variant(request, monkeypatch):
    yield from _target(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
