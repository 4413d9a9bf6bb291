"""Which backend runs, what is imported, and what happens when one is missing."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from fpsloss import backends, fps_loss

EYE = torch.eye(2)


def python(code, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | environment
    command = [sys.executable, "-c", f"import sys, torch; eye = torch.eye(2)\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def no_native_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "fpsloss._cpu", None)
    monkeypatch.delitem(sys.modules, "fpsloss.backends.cpu", raising=False)
    for name in "load", "resolve":
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))


def test_auto_picks_the_native_kernel():
    assert backends.auto(torch.device("cpu")).name == "cpu"
    assert backends.auto(torch.device("mps")).name == "torch"


def test_auto_warns_once_without_the_native_build(no_native_build):
    with pytest.warns(UserWarning, match="slower torch backend.*not built") as warned:
        losses = [fps_loss(EYE, EYE, scale=1.0).item() for _ in range(3)]
    assert len(warned) == 1
    assert losses == pytest.approx([0.3132617] * 3)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_named_backend_never_falls_back(no_native_build, name):
    with pytest.raises(RuntimeError, match=f"backend='{name}' cannot run on cpu tensors"):
        fps_loss(EYE, EYE, backend=name)


def test_triton_refuses_cpu_tensors_outside_its_interpreter():
    pytest.importorskip("triton")
    result = python("import fpsloss; fpsloss.fps_loss(eye, eye, backend='triton')")
    assert "TRITON_INTERPRET=1" in result.stderr.splitlines()[-1]


def test_unknown_instruction_set_is_an_error():
    result = python("import fpsloss; fpsloss.fps_loss(eye, eye)", FPSLOSS_CPU_ISA="avx9")
    assert "FPSLOSS_CPU_ISA is 'avx9'" in result.stderr.splitlines()[-1]
    assert result.returncode


def test_a_cpu_loss_imports_nothing_beyond_torch():
    result = python(
        "before = set(sys.modules); import fpsloss\n"
        "fpsloss.fps_loss(eye.requires_grad_(), eye).backward()\n"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(sorted(new - sys.stdlib_module_names - {'torch'}))"
    )
    assert result.stdout.strip() == "['fpsloss']", result.stderr


def test_cpu_kernel_leaves_denormals_switched_on():
    x = torch.randn(600, 32)
    fps_loss(x, x)
    assert (torch.full((1 << 20,), 1e-38) / 16).view(torch.int32).all()
