"""The ranks of one call: they agree on it first, so that a bad rank raises on all of them."""

import hashlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fpsloss import backends

Group: TypeAlias = "dist.ProcessGroup"
T = TypeVar("T")


class World(NamedTuple):
    group: "Group | None" = None  # None for one process
    rank: int = 0
    queries: tuple[int, ...] = ()  # each rank's M
    docs: tuple[int, ...] = ()  # each rank's N
    column_bias: bool = False  # whether any rank's bias has an entry for each doc

    @property
    def size(self) -> int:
        return max(len(self.queries), 1)

    def over_queries(self) -> "World":
        """For a problem whose columns are the queries."""
        return self._replace(docs=self.queries)

    def total(self, x: Tensor) -> Tensor:
        """The differentiable sum of every rank's `x`."""
        result: Tensor = x if self.group is None else _Total.apply(x, self.group)
        return result

    def shared(self, x: Tensor) -> Tensor:
        """`x`, which every rank holds alike, with the mean of their gradients as its own."""
        result: Tensor = _Shared.apply(x, self) if x.requires_grad else x
        return result


ALONE = World()


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(upstream, ctx.group), None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, world: World) -> Tensor:
        ctx.world = world
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.world.total(upstream) / ctx.world.size, None


def eagerly(function: Callable[..., T], *args: Any) -> T:
    """Calls outside any compiled graph, which could neither wait for ranks nor catch an error."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    return function(*args)


def join(group: Group, arguments: Mapping[str, Any], check: Callable[[], T]) -> tuple[World, T]:
    """Runs this rank's `check`, then compares notes with the others in one small exchange.

    `arguments` are the call's, with "query", "doc" and "backend" among them.
    """
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a torch.distributed process group that this rank is in, "
            f"such as torch.distributed.group.WORLD; got {group!r}"
        )
    query, doc, bias = arguments["query"], arguments["doc"], arguments.get("bias")
    failure, terms, sizes = None, {}, [0, 0, 0]
    try:
        checked = check()
        _check_device(group, query.device)
        backends.resolve(arguments["backend"], query.device)
        terms = {name: _term(name, value) for name, value in arguments.items()}
        sizes = [len(query), len(doc), isinstance(bias, Tensor) and bias.shape == doc.shape[:1]]
    except Exception as error:
        failure = error

    digest = int.from_bytes(hashlib.sha256(repr(terms).encode()).digest()[:7])
    mine = torch.tensor([failure is not None, digest, *sizes], device=_header_device(group, query))
    headers = mine.new_empty(group.size(), len(mine))
    dist.all_gather(list(headers), mine, group=group)
    failed, digests, queries, docs, column_bias = map(tuple, headers.T.tolist())
    if any(failed) or len(set(digests)) > 1:
        raise _explain(group, failure, terms)
    if not any(queries):
        raise ValueError("query must not be empty on every rank")
    return World(group, group.rank(), queries, docs, any(column_bias)), checked


def _carriers(group: Group) -> dict[str, str]:
    """Device type -> what sends its tensors, as in {"cuda": "nccl"}."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _header_device(group: Group, query: object) -> torch.device:
    devices = list(_carriers(group))
    if "cpu" in devices:  # which does not wait for the GPU
        return torch.device("cpu")
    if isinstance(query, Tensor) and query.device.type in devices:
        return query.device
    return torch.device(devices[0])


def _check_device(group: Group, device: torch.device) -> None:
    carrier = _carriers(group).get(device.type)
    if carrier is None or (carrier == "gloo" and device.type != "cpu"):
        raise ValueError(
            f"group cannot send {device.type} tensors from rank to rank: "
            f"it has {dist.get_backend_config(group)}. Use nccl for GPUs and gloo for CPUs"
        )


def _term(name: str, value: object) -> str:
    """What must be equal on all ranks for them to send the same messages, in backward too."""
    if not isinstance(value, Tensor):
        return repr(
            float(value) if not isinstance(value, bool) and isinstance(value, Real) else value
        )
    term = "a tensor"
    if name in ("query", "doc", "negatives"):
        term = f"a {value.device.type} {value.dtype} tensor with D={value.shape[-1]}"
    return term + (
        " that needs a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    )


def _explain(group: Group, failure: Exception | None, terms: dict[str, str]) -> Exception:
    notes: list[Any] = [None] * group.size()
    dist.all_gather_object(notes, (failure and str(failure), terms), group=group)
    if failure is not None:
        return failure
    for rank, (message, _) in enumerate(notes):
        if message is not None:
            return ValueError(f"rank {rank} has bad input: {message}")
    first = notes[0][1]
    rank, other = next((rank, note[1]) for rank, note in enumerate(notes) if note[1] != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return ValueError(
        f"ranks disagree on {name}: rank 0 has {first.get(name)}, "
        f"and rank {rank} has {other.get(name)}"
    )
