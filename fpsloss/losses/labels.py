"""Labels spread over several columns: label smoothing, and several positives a row.

With label t_j on logit z_j, the loss is the one-positive loss less the sum of t_j (z_j - pos).
Logits are linear in the docs, so a sum of them is one query times a sum of docs: O(M D) in all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpsloss.backends.contract import Problem
from fpsloss.losses import linear, ring
from fpsloss.losses.batch import of_positives
from fpsloss.losses.options import Options
from fpsloss.losses.world import World

Columns = tuple[Problem, World]


class Sums(NamedTuple):
    """Over some of each row's columns, never its own positive."""

    gap: Tensor  # [M] sum of z - pos
    columns: Tensor | int  # how many


class Gaps(NamedTuple):
    positives: Sums | None  # the row's other positives
    every: Sums | None  # all that is in its softmax


def term(sets: Sequence[Gaps], options: Options) -> Tensor:
    """[M], to add to the rows' losses."""
    terms: list[Tensor] = []
    smoothing = options.label_smoothing
    for share, parts in zip((1 - smoothing, smoothing), zip(*sets, strict=True), strict=True):
        present = [part for part in parts if part is not None]
        if present:
            gap = sum([part.gap for part in present[1:]], present[0].gap)
            terms.append(gap * (-share / sum([part.columns for part in present], 1)))
    return sum(terms[1:], terms[0])


def own_gaps(logits: Tensor, mask: Tensor | None, pos: Tensor) -> Gaps:
    """Of each row's own [M, K] negatives."""
    gap = logits - pos[:, None]
    if mask is None:
        return Gaps(None, Sums(gap.sum(1), gap.shape[1]))
    return Gaps(None, Sums(torch.where(mask, gap, 0).sum(1), mask.sum(1).to(gap.dtype)))


def gaps(columns: Columns, partners: Tensor, offset: Tensor | None, options: Options) -> Gaps:
    """A row's `pos` is its scaled product with its partner, plus `offset`. All are normalized."""
    p, world = columns
    table, (n, d) = p.doc, p.doc.shape
    # More columns bring the sum of the biases and the count through the same sums.
    counted = p.bias is not None or len(p.id_pairs) > 0
    if p.bias is not None:
        table = torch.cat([table, p.bias[:, None], table.new_ones(n, 1)], 1)
        table = linear.unpadded(table, p.bias != -torch.inf)
    elif counted:
        table = torch.cat([table, table.new_ones(n, 1)], 1)

    def over(sums: Tensor) -> Sums:
        count: Tensor | int
        if counted:
            count = sums.detach()[:, -1]
            apart = sums[:, :d].addcmul(count[:, None], partners, value=-1)
        else:
            count = (n if world.group is None else sum(world.docs)) - 1
            apart = sums - count * partners
        gap = (p.query * apart).sum(1) * p.scale
        gap = gap if p.bias is None else gap + sums[:, d]
        return Sums(gap if offset is None else gap - count * offset, count)

    own = of_positives(table, p)
    equal = _equal_id_sums(table, p, world) if p.id_pairs else own
    positives = every = None
    if options.equal_ids == "positive":
        positives = over(equal - own)
    if options.label_smoothing > 0:
        every = over(world.total(table.sum(0)) - (equal if positives is None else own))
    return Gaps(positives, every)


def _equal_id_sums(table: Tensor, p: Problem, world: World) -> Tensor:
    """For each row, the sum of `table` over the columns that share either kind of id with it."""

    def sums(lengths: Sequence[int], *pairs: tuple[Tensor, Tensor]) -> Tensor:
        n = pairs[-1][1].shape[0]  # only the first M docs have a query id
        if len(pairs) == 1 and world.group is None and not torch.compiler.is_compiling():
            return _local_sums(linear.head(table, n), *pairs[0])
        rows = torch.stack([rows for rows, _ in pairs], 1)
        cols = torch.stack([cols[:n] for _, cols in pairs], 1)
        result: Tensor = _Matches.apply(
            linear.head(table, n), rows, cols, world, world.queries, lengths
        )
        return result

    if len(p.id_pairs) == 1:
        return sums(world.queries if p.row_doc_ids is None else world.docs, *p.id_pairs)
    by_doc, by_query = p.id_pairs
    both = sums(world.queries, by_doc, by_query)
    return sums(world.docs, by_doc) + sums(world.queries, by_query) - both


def _local_sums(table: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """`_Matches` in a third of the launches, where each of `rows` [M] is among `cols` [N].

    An embedding's backward is a repeatable segment sum, until the compiler turns it into atomics.
    """
    keys = cols.sort().values
    rows, cols = (torch.searchsorted(keys, ids.contiguous()) for ids in (rows, cols))
    sums = torch.ops.aten.embedding_dense_backward.default(table, cols, cols.shape[0], -1, False)
    return torch.embedding(sums, rows)


def _matching_sums(table: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """For each key of `rows` [M, k], the sum of `table` [N, C] where `cols` [N, k] equals it."""
    n = cols.shape[0]
    wanted, keys = rows[:, 0].contiguous(), cols[:, 0].contiguous()
    if cols.shape[1] == 2:  # number each id by its place among all, then pair the numbers
        kinds = (torch.cat([rows[:, k], cols[:, k]]) for k in range(2))
        first, second = (torch.searchsorted(ids.sort().values, ids) for ids in kinds)
        wanted, keys = (first * first.shape[0] + second).split([rows.shape[0], n])
    keys, order = keys.sort(stable=True)
    # A sorted segment sum, which is repeatable. Bag b is the run of equal keys that starts at b.
    bags = torch.arange(n + 1, device=keys.device)
    offsets = torch.searchsorted(torch.searchsorted(keys, keys), bags)
    sums = torch.nn.functional.embedding_bag(order, table.contiguous(), offsets, mode="sum")
    bag = torch.searchsorted(keys, wanted)
    missing = bag == torch.searchsorted(keys, wanted, right=True)
    return sums.index_select(0, bag.masked_fill_(missing, n))  # bag n is empty


def _over_ranks(
    table: Tensor, rows: Tensor, cols: Tensor, world: World, lengths: Sequence[int]
) -> Tensor:
    if world.group is None:
        return _matching_sums(table, rows, cols)
    total = table.new_zeros(len(rows), table.shape[1])

    def visit(owner: int, shard: ring.Parcel) -> ring.Parcel:
        if lengths[owner]:
            total.add_(_matching_sums(shard[0], rows, shard[1]))
        return ()

    ring.circulate(world, (table, cols), (lengths, lengths), visit)
    return total


class _Matches(torch.autograd.Function):
    """`_matching_sums` over all ranks' columns. Its backward is itself, with the sides swapped."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        rows: Tensor,
        cols: Tensor,
        world: World,
        row_lengths: Sequence[int],
        col_lengths: Sequence[int],
    ) -> Tensor:
        ctx.save_for_backward(rows, cols)
        ctx.world, ctx.row_lengths = world, row_lengths
        return _over_ranks(table.detach(), rows, cols, world, col_lengths)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, cols = ctx.saved_tensors
        return _over_ranks(upstream, cols, rows, ctx.world, ctx.row_lengths), *[None] * 5
