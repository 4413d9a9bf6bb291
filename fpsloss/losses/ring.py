"""A rank's rows against every rank's docs. Shards go round a ring, one hop ahead of the kernels.

Backward sends the shards round again rather than keep them, so memory does not grow with the ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fpsloss import backends, ops
from fpsloss.backends.contract import Gradients, Mode, Needs, Problem, Scores
from fpsloss.losses.world import World

Parcel = Sequence[Any]  # tensors or None, each with a first dimension that depends on its owner
Lengths = Sequence[Sequence[int]]  # for each of them, that dimension on every rank


class _Hop:
    """Sends a parcel to the next rank, while `owner`'s arrives from the one before."""

    def __init__(
        self, world: World, parcel: Parcel, lengths: Lengths, owner: int, tag: int
    ) -> None:
        self.sent = [x if x is None else x.contiguous() for x in parcel]
        self.received = [
            x if x is None else x.new_empty(length[owner], *x.shape[1:])
            for x, length in zip(parcel, lengths, strict=True)
        ]
        moves = (dist.isend, self.sent, 1), (dist.irecv, self.received, -1)
        transfers = [
            dist.P2POp(
                move, x, group=world.group, tag=tag + k, group_peer=(world.rank + way) % world.size
            )
            for move, tensors, way in moves
            for k, x in enumerate(tensors)
            if x is not None and x.numel()
        ]
        self.requests = dist.batch_isend_irecv(transfers) if transfers else []

    def wait(self) -> Parcel:
        for request in self.requests:
            request.wait()
        received, self.sent, self.received, self.requests = self.received, [], [], []
        return received


def circulate(
    world: World,
    shard: Parcel,
    lengths: Lengths,
    visit: Callable[[int, Parcel], Parcel],
    reply_lengths: Lengths = (),
    combine: Callable[..., Tensor] = torch.add,
) -> Parcel:
    """Calls `visit(owner, shard)` on every rank's shard, this rank's first.

    What it returns is a reply to the owner. Replies follow their shard one hop behind and are
    combined on the way; the result is all ranks' reply to this one.
    """

    def absorb(reply: Parcel, hop: _Hop | None) -> Parcel:
        if hop is not None:
            for x, y in zip(reply, hop.wait(), strict=True):
                if x is not None:
                    combine(x, y, out=x)
        return reply

    home: Parcel = ()
    replies = None
    for step in range(world.size):
        owner, following = (world.rank - step) % world.size, (world.rank - step - 1) % world.size
        arriving = _Hop(world, shard, lengths, following, 0) if step + 1 < world.size else None
        if step == 0:
            home = visit(owner, shard)
        else:
            reply = absorb(visit(owner, shard), replies)
            replies = _Hop(world, reply, reply_lengths, following, len(shard))
        shard = () if arriving is None else arriving.wait()
    return absorb(home, replies)


def scores(problem: Problem, backend: str, world: World, symmetric: bool = False) -> Scores:
    """`ops.scores` over all ranks: `neg` has every rank's docs, and `col_neg` every rank's rows."""
    if world.group is None:
        return ops.scores(problem, backend)
    ring = _Ring(problem, backend, world, symmetric)
    return Scores(*_RingScores.apply(ring, *problem[:4]))


class _Ring:
    def __init__(self, problem: Problem, backend: str, world: World, symmetric: bool) -> None:
        self.backend, self.world = backend, world
        # Autograd keeps the differentiable fields.
        self.rest: Parcel = [x.contiguous() if isinstance(x, Tensor) else x for x in problem[4:]]
        self.columns = world.queries if symmetric else (0,) * world.size
        self.lengths = world.docs, world.docs, world.docs, world.queries  # of `_shard`

    def problem(self, query: Tensor, doc: Tensor, scale: Tensor, bias: Tensor | None) -> Problem:
        return Problem(query, doc, scale, bias if bias is None else bias.contiguous(), *self.rest)

    @staticmethod
    def _shard(p: Problem) -> Parcel:
        return p.doc, p.bias, p.col_doc_ids, p.col_query_ids

    def _against(self, p: Problem, owner: int, shard: Parcel) -> Problem | None:
        """This rank's rows and one shard, or None if either is empty."""
        doc, bias, doc_ids, query_ids = shard
        if not len(p.query) or not len(doc):
            return None
        if owner == self.world.rank:
            return p
        if query_ids is not None and not len(query_ids):
            p, query_ids = p._replace(row_query_ids=None), None
        return p._replace(
            doc=doc,
            bias=bias,
            targets=torch.full((len(p.query),), -1, device=doc.device),
            col_doc_ids=doc_ids,
            col_query_ids=query_ids,
            columns=self.columns[owner],
        )

    def scores(self, p: Problem) -> Scores:
        softmax = p.mode == Mode.SOFTMAX
        combine = torch.logaddexp if softmax else torch.add
        pos = p.empty(len(p.query))
        neg = p.empty(len(p.query)).fill_(-torch.inf if softmax else 0)

        def visit(owner: int, shard: Parcel) -> Parcel:
            if (part := self._against(p, owner, shard)) is None:
                return [p.empty(self.columns[owner]).fill_(-torch.inf)]
            result = backends.select(self.backend, part).scores(part, None)
            if part is p:
                pos.copy_(result.pos)
            combine(neg, result.neg, out=neg)
            return [result.col_neg]

        replies = circulate(
            self.world, self._shard(p), self.lengths, visit, [self.columns], combine
        )
        return Scores(pos, neg, replies[0])

    def gradients(self, p: Problem, scores: Scores, upstream: Scores, needs: Needs) -> Gradients:
        """Against the merged sums, each shard's gradient is its part of the whole."""
        own = _zeros(p, Needs(query=needs.query, scale=needs.scale))
        no_positive = torch.zeros_like(scores.pos)

        def visit(owner: int, shard: Parcel) -> Parcel:
            *shard, col_neg, g_col = shard
            if (part := self._against(p, owner, shard)) is None:
                result = _zeros(p._replace(doc=shard[0]), Needs(doc=needs.doc, bias=needs.bias))
                return result.doc, result.bias
            pos, g_pos = (scores.pos, upstream.pos) if part is p else (no_positive, no_positive)
            result = backends.select(self.backend, part).gradients(
                part,
                Scores(pos, scores.neg, col_neg),
                None,
                Scores(g_pos, upstream.neg, g_col),
                needs,
            )
            for total, more in zip(own, result, strict=True):
                if total is not None and more is not None:
                    total += more
            return result.doc if needs.doc else None, result.bias

        shard = *self._shard(p), scores.col_neg, upstream.col_neg
        lengths = *self.lengths, self.columns, self.columns
        doc, bias = circulate(self.world, shard, lengths, visit, [self.world.docs] * 2)
        return own._replace(doc=doc, bias=bias)


def _zeros(problem: Problem, needs: Needs) -> Gradients:
    return Gradients(*(x if x is None else x.zero_() for x in Gradients.empty(problem, needs)))


class _RingScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, *inputs: Any) -> tuple[Tensor, ...]:
        result = ring.scores(ring.problem(*inputs))
        ctx.ring = ring
        ctx.save_for_backward(*inputs, *result)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, pos, neg, col_neg = ctx.saved_tensors
        with torch.no_grad():
            # Autograd may hand over a view, or zeros that have no memory.
            dense = Scores(*(pos.new_empty(g.shape).copy_(g) for g in upstream))
            gradients = ctx.ring.gradients(
                ctx.ring.problem(*inputs),
                Scores(pos, neg, col_neg),
                dense,
                Needs(*ctx.needs_input_grad[1:]),
            )[:4]
        return None, *ops.first_order(gradients, *inputs, *upstream)
