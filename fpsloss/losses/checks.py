"""Argument checks. Every message names the argument and what was received."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from fpsloss import backends

_REDUCTIONS = ("mean", "sum", "none")
_BACKENDS = ("auto", *backends.NAMES)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CPU = torch.device("cpu")
_NUMBERS = float, int, Real
# An option is checked before any dtype is known, so it must fit the narrowest that we compute in.
_TINY, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, Real | str | None):
        return repr(value)
    kind = type(value)  # with its module, as numpy's bool is also called bool
    return "a " + f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")


def option(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {_describe(value)}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {_describe(value)}")


def same_device(name: str, value: Tensor, query: Tensor) -> None:
    if value.device != query.device:
        raise ValueError(f"{name} must be on query's device, {query.device}; got {value.device}")


def reduction(value: str) -> None:
    option("reduction", value, _REDUCTIONS)


def backend(value: str) -> None:
    option("backend", value, _BACKENDS)


def _floats(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be a float32, bfloat16, float16 or float64 tensor; got {_describe(value)}"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got layout {value.layout}")


def embeddings(query: Tensor, doc: Tensor, shard: bool = False) -> None:
    """A rank's `shard` may have no rows."""
    for name, value in ("query", query), ("doc", doc):
        _floats(name, value)
        if value.ndim != 2:
            raise ValueError(f"{name} must have shape [rows, D]; got {_describe(value)}")
        if value.numel() == 0 and not (shard and value.shape[1]):
            raise ValueError(f"{name} must not be empty; got {_describe(value)}")
    if query.shape[1] != doc.shape[1]:
        raise ValueError(
            f"query and doc must have the same D; got {list(query.shape)} and {list(doc.shape)}"
        )
    same_device("doc", doc, query)


def pairs(query: Tensor, doc: Tensor) -> None:
    embeddings(query, doc)
    if query.shape[0] != doc.shape[0]:
        raise ValueError(
            f"doc must have one row for each query; "
            f"got {query.shape[0]} queries and {doc.shape[0]} docs"
        )


def negatives(value: Tensor, query: Tensor, flat: str | None = None) -> None:
    """[M, K, D], or with `flat` also a matrix: [M, D] if it is "M", and any [K, D] if "K"."""
    _floats("negatives", value)
    m, d = query.shape
    known = value.ndim == 3 or (value.ndim == 2 and flat is not None)
    pool = value.ndim == 2 and flat == "K"
    if not (known and value.shape[-1] == d and (pool or value.shape[0] == m)):
        matrix = "" if flat is None else f" or [{m if flat == 'M' else flat}, {d}]"
        raise ValueError(f"negatives must have shape [{m}, K, {d}]{matrix}; got {_describe(value)}")
    same_device("negatives", value, query)


def per_negative(name: str, value: Tensor, negatives: Tensor) -> Tensor:
    """A real tensor with one entry for each negative."""
    real(name, value)
    if value.shape != negatives.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {list(negatives.shape[:-1])}, one entry for each negative; "
            f"got {_describe(value)}"
        )
    same_device(name, value, negatives)
    return value


def negative_mask(value: Tensor | None, negatives: Tensor) -> None:
    if value is not None and per_negative("negative_mask", value, negatives).dtype != torch.bool:
        raise TypeError(
            f"negative_mask must be a bool tensor, True for a real negative; got {_describe(value)}"
        )


def real(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(f"{name} must be a tensor of real numbers; got {_describe(value)}")


def vector(name: str, value: Tensor, length: int, of: str, query: Tensor) -> Tensor:
    """A real tensor with one entry for each query or each doc."""
    real(name, value)
    if value.ndim != 1 or value.shape[0] != length:
        raise ValueError(
            f"{name} must have shape [{length}], one entry for each {of}; got {_describe(value)}"
        )
    same_device(name, value, query)
    return value


def integers(name: str, value: Tensor, length: int, of: str, query: Tensor) -> Tensor:
    """As `vector`, returned as int64."""
    return int64(name, vector(name, value, length, of, query))


def int64(name: str, value: Tensor) -> Tensor:
    real(name, value)
    if value.is_floating_point() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor; got {_describe(value)}")
    return value.long()


def scalar(name: str, value: float | Tensor, query: Tensor, dtype: torch.dtype) -> Tensor:
    """A number or one-element tensor, returned with no dimensions.

    A number stays on the CPU, which saves a launch; a tensor goes to query's device.
    """
    if not isinstance(value, Tensor):
        number(name, value)
        if torch.compiler.is_compiling():  # a product keeps a changing float out of the guards
            return query.new_ones((), dtype=dtype) * value
        try:
            return torch.scalar_tensor(float(value), dtype=dtype, device=_CPU)
        except (OverflowError, RuntimeError) as error:
            raise ValueError(f"{name} must be within {dtype}'s range; got {value}") from error
    if value.numel() != 1 or value.is_complex():
        raise ValueError(f"{name} must be a number or hold one; got {_describe(value)}")
    if value.device.type != "cpu":  # as everywhere in torch, a CPU scalar goes with any device
        same_device(name, value, query)
    return value.reshape(()).to(query.device, dtype, non_blocking=True)


def number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number; got {_describe(value)}")


def positive(name: str, value: float) -> None:
    """Its reciprocal is finite too."""
    number(name, value)
    if not _TINY <= value <= _LARGEST:
        raise ValueError(f"{name} must be positive, and within float32's range; got {value}")


def count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {_describe(value)}")


def sequence(name: str, value: object) -> None:
    if not isinstance(value, list | tuple) or not value:
        raise TypeError(f"{name} must be a list or tuple that is not empty; got {_describe(value)}")


def between(name: str, value: float, low: float, high: float) -> None:
    number(name, value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be in [{low:g}, {high:g}]; got {value}")


def finite(name: str, value: float) -> None:
    number(name, value)
    if not -_LARGEST <= value <= _LARGEST:
        raise ValueError(f"{name} must be finite, and within float32's range; got {value}")


def values(name: str, value: Tensor, valid: Tensor, rule: str) -> None:
    """Checks what a tensor holds. Off the CPU, or compiled, this asserts without waiting."""
    if value.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(valid.all(), f"fpsloss: {name} must be {rule}")
    elif not valid.all():
        raise ValueError(f"{name} must be {rule}; got {value[~valid][0].item()}")
