"""The C++ backend: one call into csrc/cpu for each entry."""

import os

import torch  # before the extension, which must find torch's OpenMP runtime already loaded
from torch import Tensor

import fpsloss._cpu as native
from fpsloss.backends import contract
from fpsloss.backends.contract import Needs, Problem
from fpsloss.backends.native import Job, NativeBackend

_CPU = torch.device("cpu")
_BITS = {torch.bfloat16: 8, "bf16": 8, torch.float16: 11, "tf32": 11}


def _fp32_bits(problem: Problem) -> int:
    """The precision that autocast, or else torch's matmul setting, leaves an fp32 operand."""
    return _BITS.get(problem.autocast or torch._C._get_fp32_precision_getter("mkldnn", "matmul"), 24)


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_CPU)


class CpuBackend(NativeBackend):
    narrows = True

    def __init__(self) -> None:
        self.instruction_set = os.environ.get("FPSLOSS_CPU_ISA") or native.INSTRUCTION_SETS[0]
        if self.instruction_set not in native.INSTRUCTION_SETS:
            raise ValueError(
                f"FPSLOSS_CPU_ISA is {self.instruction_set!r}, "
                f"but this CPU runs {', '.join(native.INSTRUCTION_SETS)}"
            )

    def refusal(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it takes CPU tensors"

    def describe(self) -> str:
        return f"C++, {self.instruction_set}, {torch.get_num_threads()} threads"

    def carry_shape(self, problem: Problem, needs: Needs) -> tuple[int, ...] | None:
        """The logits themselves, where a pass costs more than a trip through memory."""
        (m, d), n, lanes = problem.query.shape, problem.doc.shape[0], native.TILE_QUERIES
        if d < native.KEEP_WHOLE_DIM or not needs.logits or not problem.may_keep_logits:
            return None
        tiles = (m + lanes - 1) // lanes
        # Half of the workspace, since the call's own scratch comes on top.
        fits = tiles * n * lanes * problem.dtype.itemsize <= contract.WORKSPACE_BYTES // 2
        return (tiles, n, lanes) if fits else None

    def run(self, problem: Problem, job: Job) -> None:
        native.run(
            job,
            native.INSTRUCTION_SETS.index(self.instruction_set),
            torch.get_num_threads(),
            contract.WORKSPACE_BYTES,
            _fp32_bits(problem),
            _allocate,
        )


BACKEND = CpuBackend()
