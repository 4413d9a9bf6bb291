"""How a problem's rows and probability tiles are held on the tensor cores."""

import torch

from fpsloss.backends.contract import Problem
from fpsloss.backends.triton.config import Format, streams

_HALVES = (torch.float16, torch.bfloat16)


def choose_format(problem: Problem) -> Format:
    dtype, planes = _operand(problem)
    d = problem.query.shape[1]
    stream = Format(dtype, planes, max(32, 1 << (d - 1).bit_length()), stream=True)
    if streams(problem.query.device, stream):
        return stream
    # Vendor GEMMs take no planes, and follow torch's fp32 precision by themselves.
    dtype = dtype if planes == 1 else torch.float32
    return Format(dtype, 1, -(-d // 64) * 64, stream=False, tf32=_allows_tf32())


def _allows_tf32() -> bool:
    # This mirrors torch.get_float32_matmul_precision(), which raises once the newer switch is used.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _operand(problem: Problem) -> tuple[torch.dtype, int]:
    dtype = torch.promote_types(problem.query.dtype, problem.doc.dtype)
    if dtype == torch.float64:
        return dtype, 1
    if dtype == torch.float32 and problem.autocast in _HALVES:
        dtype = problem.autocast
    if problem.normalize:
        # Unit rows fit fp16, which has TF32's 11 bits; two planes of it have fp32's.
        return torch.float16, 1 if dtype in _HALVES or _allows_tf32() else 2
    if dtype in _HALVES:
        return dtype, 1
    return torch.bfloat16, 2 if _allows_tf32() else 3
