"""The C++ backend: one call into csrc/cpu for each entry."""

import os
from collections.abc import Sequence

import torch  # before the extension, which must find torch's OpenMP runtime already loaded
from torch import Tensor

import fpsloss._cpu as native
from fpsloss.backends import contract
from fpsloss.backends.contract import Gradients, Needs, Problem, Reduction
from fpsloss.backends.native import Job, NativeBackend, addresses

_CPU = torch.device("cpu")
# torch's matmul setting may change between `scores` and `gradients`, and exp() of logits that were
# rounded otherwise than their log-sum is unbounded. So only `reduced` takes "bf16" at its word.
_BITS = {torch.bfloat16: 8, torch.float16: 11, "bf16": 11, "tf32": 11}


def _matmul_setting() -> str:
    """torch.backends.mkldnn.matmul.fp32_precision, without its Python wrappers."""
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul")


def _fp32_bits(problem: Problem) -> int:
    """The precision that autocast, or else torch's matmul setting, leaves an fp32 operand."""
    return _BITS.get(problem.autocast or _matmul_setting(), 24)


def _readable(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Autograd may hand over a lazy negation, zeros with no memory, or whatever a hook unpacked."""
    if x.dtype is dtype and x.is_contiguous() and not (x.is_neg() or x._is_zerotensor()):
        return x
    return torch.empty(x.shape, dtype=dtype, device=_CPU).copy_(x.detach())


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

    def reduced(
        self, problem: Problem, reduction: Reduction, needs: Needs
    ) -> tuple[Tensor, Gradients]:
        if problem.autocast is None and _matmul_setting() == "bf16":
            problem = problem._replace(autocast=torch.bfloat16)
        return super().reduced(problem, reduction, needs)

    def run(self, problem: Problem, job: Job) -> None:
        native.run(
            job,
            native.INSTRUCTION_SETS.index(self.instruction_set),
            torch.get_num_threads(),
            contract.WORKSPACE_BYTES,
            _fp32_bits(problem),
            _allocate,
        )

    def cosines(self, query: Tensor, docs: Tensor | None) -> Tensor:
        """Of [M, D] queries with their own [M, D] or [M, K, D] docs; with none, the unit rows.

        All are contiguous, not empty, and alike in fp32 or fp64.
        """
        out = torch.empty_like(query) if docs is None else docs.new_empty(docs.shape[:-1])
        self._run_cosines(query, docs, None, out, None, None)
        return out

    def cosine_gradients(
        self, query: Tensor, docs: Tensor | None, upstream: Tensor, needs: Sequence[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        dtype = upstream.dtype
        query, upstream = _readable(query, dtype), _readable(upstream, dtype)
        docs = None if docs is None else _readable(docs, dtype)
        d_query = torch.empty_like(query) if needs[0] else None
        d_docs = torch.empty_like(docs) if docs is not None and needs[1] else None
        self._run_cosines(query, docs, upstream, None, d_query, d_docs)
        return d_query, d_docs

    def _run_cosines(self, query: Tensor, docs: Tensor | None, *others: Tensor | None) -> None:
        entries, d = query.numel(), query.shape[-1]
        native.cosines(
            entries // d,
            0 if docs is None else docs.numel() // entries,
            d,
            query.dtype is torch.float64,
            addresses(query, docs, *others),
            contract.NORM_EPS,
            native.INSTRUCTION_SETS.index(self.instruction_set),
            torch.get_num_threads(),
        )


BACKEND = CpuBackend()
