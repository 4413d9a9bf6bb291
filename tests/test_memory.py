"""Memory stays linear: past the rows themselves, there is one bounded workspace."""

import pytest
import torch
from reference import run

from fpsloss import fps_loss
from fpsloss.backends import contract
from fpsloss.bench.meters import peak_bytes

CPU = torch.device("cpu")
OPTIONS = {
    "plain": {},
    "none": {"reduction": "none"},
    "symmetric with ids": {"symmetric": True, "doc_ids": torch.arange(8192) // 2},
}


def test_the_meter_sees_a_passing_peak():
    assert peak_bytes(lambda: torch.ones(1 << 20).sum(), CPU) == pytest.approx(4 << 20, rel=0.01)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_workspace_is_respected(backend, monkeypatch, options):
    if backend.name == "triton" and backend.device.type == "cpu":
        pytest.skip("test_triton_compile.py counts Triton's memory without the slow interpreter")
    monkeypatch.setattr(contract, "WORKSPACE_BYTES", 16 << 20)
    query, doc = map(backend.to, torch.randn(2, 8192, 16))
    run(backend.loss, query[:8], doc[:8])  # cuBLAS allocates its own workspace on first use
    peak = peak_bytes(lambda: run(backend.loss, query, doc, **options), backend.device)
    assert peak < contract.WORKSPACE_BYTES + (16 << 20)  # the logits would take 256 MiB


def test_cpu_at_65536_rows():
    query, doc = torch.randn(2, 65536, 64)
    gradients = query.nbytes + doc.nbytes
    assert peak_bytes(lambda: run(fps_loss, query, doc), CPU) - gradients < 300 << 20
