"""The gradient cache: a batch's embeddings, with one chunk's activations alive at a time.

Forward embeds the chunks without a graph. Backward embeds each again and sends its part of the
gradient through it. Both are one autograd node, so whatever follows is an ordinary loss.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fpsloss import replay
from fpsloss.losses import checks

Tower = Callable[[Any], Tensor]


def cached_embed(
    *pairs: tuple[Tower, Any],
    chunk_size: int | Sequence[int | None] | None,
    modules: Iterable[nn.Module] = (),
) -> tuple[Tensor, ...]:
    """`tower(inputs)` for each pair, in the activation memory of one chunk.

    `backward()` on any loss of the results runs the towers again, under the same random state and
    autocast, and leaves the gradients that one plain step on the same chunks would.

    Args:
        pairs: (tower, inputs). A tower takes a chunk of its inputs as its one argument, and returns
            a tensor with a row for each. Inputs are a tensor, or a dict or tuple of tensors, cut
            along their first dimension. A tower may appear more than once.
        chunk_size: rows in a chunk, for all pairs or for each. With None, the inputs are a list of
            chunks that you have cut.
        modules: what a tower calls, if it is neither a module nor a method of one. From these,
            DistributedDataParallel syncs once, and batch norm counts each chunk once.
    """
    sizes = chunk_size if isinstance(chunk_size, Sequence) else [chunk_size] * len(pairs)
    if not pairs or not all(isinstance(p, tuple) and len(p) == 2 and callable(p[0]) for p in pairs):
        raise TypeError("give (tower, inputs) pairs, as in cached_embed((f, x), (g, y), ...)")
    if len(sizes) != len(pairs):
        raise ValueError(f"chunk_size has {len(sizes)} entries for {len(pairs)} pairs")
    columns = [_Column(*pair, size) for pair, size in zip(pairs, sizes, strict=True)]
    tensors = [x for column in columns for chunk in column.chunks for x in _tensors(chunk)]
    owners = (module_of(column.tower) for column in columns)
    setting = replay.Setting([*modules, *(x for x in owners if x is not None)], tensors)

    anchor = torch.empty(0, requires_grad=True)  # the towers' parameters are not in the graph
    embeddings: tuple[Any, ...] = _Cached.apply(columns, setting, anchor, *tensors)
    for node in {x.grad_fn for x in embeddings} - {None}:
        # The replay goes last, so that a scale in a tower's DDP has its gradient before the sync.
        node._set_sequence_nr(0)
    return embeddings


def module_of(tower: object) -> nn.Module | None:
    """The module that a tower is, or is a method of."""
    if isinstance(tower, functools.partial):
        return module_of(tower.func)
    owner = tower if isinstance(tower, nn.Module) else getattr(tower, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _plain(inputs: Any) -> Any:
    """A tokenizer's output is a mapping but no dict, and pytree would not look inside it."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _split(inputs: Any, size: int) -> tuple[list[Any], int]:
    """The chunks, and the rows in all. Whatever has no rows goes whole into each chunk."""
    checks.count("chunk_size", size)
    leaves, layout = pytree.tree_flatten(_plain(inputs))
    rows = {len(x) for x in leaves if isinstance(x, Tensor) and x.ndim}
    if len(rows) != 1:
        raise ValueError(
            f"a tower's inputs must be tensors with one first dimension; got {sorted(rows)} in a "
            f"{type(inputs).__name__}. Otherwise cut the chunks yourself, and give chunk_size=None"
        )
    pieces = [
        x.split(int(size)) if isinstance(x, Tensor) and x.ndim else itertools.repeat(x)
        for x in leaves
    ]
    return [pytree.tree_unflatten(x, layout) for x in zip(*pieces, strict=False)], rows.pop()


class _Column:
    """One tower and its chunks."""

    def __init__(self, tower: Tower, inputs: Any, size: int | None) -> None:
        self.tower = tower
        self.rows: int | None = None
        if size is not None:
            self.chunks, self.rows = _split(inputs, size)
        elif isinstance(inputs, list) and inputs:
            self.chunks = [_plain(chunk) for chunk in inputs]
        else:
            raise TypeError(
                "with chunk_size=None, a tower's inputs must be a list of one or more chunks; "
                f"got a {type(inputs).__name__}"
            )

    def _call(self, chunk: Any) -> Tensor:
        # On a copy, as a tower may write to its input, and the replay must see the same one.
        out = self.tower(pytree.tree_map_only(Tensor, Tensor.clone, chunk))
        if not isinstance(out, Tensor) or not out.is_floating_point() or not out.ndim:
            got = (
                f"{out.dtype} {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise TypeError(f"a tower must return a floating-point tensor of rows; got {got}")
        return out

    def is_frozen(self) -> bool:
        if not isinstance(self.tower, nn.Module):
            return False
        parameters = list(self.tower.parameters())
        return bool(parameters) and not any(
            x.requires_grad for x in (*parameters, *_tensors(self.chunks))
        )

    def embed(self, setting: replay.Setting) -> Tensor:
        self.start = setting.random_state()
        with setting.autocast():
            # A view, such as the first token of the hidden states, would keep all of them alive.
            parts = [self._call(chunk).clone() for chunk in self.chunks]
        self.lengths = [len(part) for part in parts]
        if self.rows not in (None, sum(self.lengths)):
            raise ValueError(
                f"a tower must return a row for each input; got {sum(self.lengths)} for {self.rows}"
            )
        return torch.cat(parts)

    def backward(self, setting: replay.Setting, upstream: Tensor | None) -> list[Tensor | None]:
        """Adds to the tower's gradients, and returns those of the chunks' tensors."""
        if upstream is None:
            return [None] * len(_tensors(self.chunks))
        gradients, state = [], self.start
        for chunk, part in zip(self.chunks, upstream.split(self.lengths), strict=True):
            leaves = pytree.tree_map_only(
                Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), chunk
            )
            state.restore()
            with torch.enable_grad(), setting.autocast():
                out = self._call(leaves)
            state = setting.random_state()  # a backward may draw numbers too
            if out.requires_grad:
                out.backward(part)
            del out
            gradients += [x.grad for x in _tensors(leaves)]
        return gradients


class _Cached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, columns: list[_Column], setting: replay.Setting, anchor: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.columns, ctx.setting = columns, setting
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        embeddings = tuple(column.embed(setting) for column in columns)
        frozen = (column.is_frozen() for column in columns)
        ctx.mark_non_differentiable(*itertools.compress(embeddings, frozen))
        return embeddings

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not torch.autograd._is_checkpoint_valid():
            raise RuntimeError(
                "cached_embed adds to the towers' .grad, so it takes a plain backward(): "
                "no torch.autograd.grad, inputs= or create_graph=True"
            )
        _ = ctx.saved_tensors  # raises if an input was changed in place
        gradients: list[Tensor | None] = [None] * 3
        with ctx.setting.replaying():
            for column, gradient in zip(ctx.columns, upstream, strict=True):
                gradients += column.backward(ctx.setting, gradient)
        return tuple(gradients)
