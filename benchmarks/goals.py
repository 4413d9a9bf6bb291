"""The cases that are timed, and what each should reach."""

from typing import NamedTuple

import torch

from fpsloss.bench.cases import Case

BF16, FP16, FP64 = torch.bfloat16, torch.float16, torch.float64


class Row(NamedTuple):
    group: str
    case: Case
    goal: float | None = None  # times the speed of the fastest peer, or of eager in "wide"
    also: str = ""  # further goals, in words


CPU = [
    Row("goals", Case(256, 64), 2),
    Row("goals", Case(4096, 32), 3),
    Row("goals", Case(8192, 64), 2),
    Row("goals", Case(8192, 128), 1.35),
    Row("goals", Case(4096, 768), 1.05),
    Row("goals", Case(8192, 64, masks=True), 4),
    Row("goals", Case(8192, 128, symmetric=True), 1.7),
    Row("goals", Case(8192, 128, sigmoid=True), 2.5),
    *(Row("interfaces", case) for case in (Case(300, 48), Case(5000, 96))),
    *(Row("growth", Case(1 << power, 64)) for power in range(9, 17)),
    # Other shapes, dtypes and data. None may be slower than eager.
    *(
        Row("wide", case, 1)
        for case in [
            Case(8, 16),
            Case(8, 16, normalize=False),
            Case(100, 384),
            Case(3001, 2),
            Case(3001, 100),
            Case(3001, 100, trained=True),
            Case(3001, 100, trained=True, symmetric=True, masks=True),
            Case(3001, 100, reduction="none"),
            Case(8, 16, sigmoid=True),
            Case(3001, 100, trained=True, masks=True, sigmoid=True),
            Case(2000, 1024, reduction="none", sigmoid=True),
            Case(3001, 100, BF16),
            Case(1500, 100, FP16),
            Case(3001, 100, FP64),
            Case(32, 128, n=50_000),
            Case(32, 128, BF16, n=50_000, normalize=False),
            Case(50_000, 128, n=32),
            Case(50_000, 128, BF16, n=32, normalize=False),
            Case(2000, 1024, symmetric=True),
            Case(2000, 1024, reduction="none"),
            Case(2000, 1024, BF16),
            Case(2000, 1024, BF16, symmetric=True),
            Case(2000, 1024, BF16, reduction="none"),
            Case(700, 4096),
            Case(700, 4096, BF16),
            Case(700, 4096, BF16, normalize=False),
            Case(5, 640, BF16, n=30_011, normalize=False),
            Case(30_011, 640, BF16, n=5, normalize=False),
            Case(100_000, 72, n=211),
            Case(1777, 384, precision="high"),
            Case(1777, 384, autocast=True),
            Case(1777, 384, autocast=True, normalize=False),
            Case(333, 56, threads=1),
            Case(3001, 100, threads=1),
            Case(1777, 384, BF16, threads=1),
        ]
    ),
]

GPU = [
    *(
        Row("goals", Case(32768, d, BF16, symmetric=symmetric), 2, also)
        for d, also in [(128, "6x eager, 550 TFLOP/s"), (64, "6x eager")]
        for symmetric in (False, True)
    ),
    Row("goals", Case(32768, 128, BF16, sigmoid=True), 2),
    Row("goals", Case(32768, 768, BF16), 1.2, "80% of cuBLAS"),
    Row("goals", Case(32768, 768, BF16, symmetric=True), 1.2, "2x memeff and inf-cl"),
    *(Row("goals", Case(16384, d), 2, "against peers as accurate") for d in (128, 768)),
    *(Row("goals", Case(m, 128, BF16), 2) for m in (256, 1024, 2048)),
    Row("goals", Case(1 << 20, 128, BF16), None, "2.5 s, 3 GiB"),
]
