"""Builds csrc/cuda against tests/emulator, and runs the `cuda` backend on it with CPU tensors."""

import contextlib
import ctypes
import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import ninja
import pybind11
import torch

from fpsloss import backends

ROOT = Path(__file__).parent.parent
SANITIZED = os.environ.get("FPSLOSS_TEST_SANITIZED") == "1"
FLAGS = {
    False: "-O2 -ftree-vectorize -march=native",
    True: "-O1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all",
}


def build(sanitized):
    folder = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}-{int(sanitized)}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".build.lock").touch()
    includes = f"-isystem '{pybind11.get_include()}' -isystem '{sysconfig.get_path('include')}'"
    sources = ["csrc/cuda/run.cu", "csrc/cuda/bindings.cpp"]
    sources += [f"tests/emulator/{name}.cpp" for name in ("scheduler", "instructions")]
    lines = [
        f"cxx = g++ -std=c++17 -fPIC -fvisibility=hidden {FLAGS[sanitized]}",
        "rule compile",
        "  command = $cxx -Wall -Wextra -Werror -fno-strict-aliasing -x c++ -MMD -MF $out.d"
        f" -I ../../tests/emulator -I ../../csrc/cuda {includes} -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        "  command = $cxx -shared $in -o $out",
        *(f"build {k}.o: compile ../../{source}" for k, source in enumerate(sources)),
        f"build _cuda.so: link {' '.join(f'{k}.o' for k in range(len(sources)))}",
    ]
    with (folder / ".build.lock").open() as lock:  # test processes share one build
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run([Path(ninja.BIN_DIR) / "ninja"], cwd=folder, env=environment, check=True)
    return folder / "_cuda.so"


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _backend_module():
    """A second copy of fpsloss.backends.cuda, over the emulated extension."""
    native = _load("emulated._cuda", build(SANITIZED))
    with (
        mock.patch.dict(sys.modules, {"fpsloss._cuda": native}),
        mock.patch("fpsloss._cuda", native, create=True),
    ):
        return _load("emulated.cuda", ROOT / "fpsloss/backends/cuda.py")


def launches():
    return ctypes.c_long.in_dll(ctypes.CDLL(_backend_module().native.__file__), "launches").value


def install(monkeypatch, processors):
    module = _backend_module()
    monkeypatch.setattr(module, "_processors", lambda _: (processors, 228 << 10))
    monkeypatch.setattr(module.BACKEND, "refusal", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    real = backends.load
    monkeypatch.setattr(backends, "load", lambda x: module.BACKEND if x == "cuda" else real(x))
    monkeypatch.setattr(backends, "resolve", functools.cache(backends.resolve.__wrapped__))
    return module.BACKEND
