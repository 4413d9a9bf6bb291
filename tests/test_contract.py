"""The parts of the backend contract that `fps_loss` does not reach, and the ops themselves."""

import pytest
import torch
import torch.nn.functional as F
from reference import exact, run

from fpsloss import ops
from fpsloss.backends.contract import Problem, Reduction


@pytest.mark.parametrize("symmetric", [False, True])
def test_doc_shards_merge_by_logaddexp(variant, symmetric):
    """As across ranks: each shard holds some rows' positives, and ids mask across shards."""
    query, doc = torch.randn(2, 70, 5, dtype=torch.float64)
    ids, upstream = torch.randint(30, (70,)), torch.randn(70)

    def sharded(query, doc, scale):
        query, doc, scale, all_ids = map(variant.to, (query, doc, scale, ids))
        parts = []
        for shard in slice(0, 3), slice(3, 70):
            targets = variant.to(torch.arange(70) - shard.start)
            columns = len(doc[shard]) if symmetric else 0
            problem = Problem(
                query, doc[shard], scale, None, targets, all_ids, all_ids[shard], columns=columns
            )
            parts.append(ops.scores(problem, variant.name))
        pos = parts[0].pos + parts[1].pos
        loss = F.softplus(torch.logaddexp(parts[0].neg, parts[1].neg) - pos)
        if symmetric:
            loss = (loss + F.softplus(torch.cat([part.col_neg for part in parts]) - pos)) / 2
        return loss.cpu()

    shared = {"scale": torch.tensor(3.0, dtype=torch.float64), "upstream": upstream}
    reference = exact(query, doc, doc_ids=ids, symmetric=symmetric, reduction="none", **shared)
    torch.testing.assert_close(run(sharded, query, doc, **shared), reference)


@pytest.mark.parametrize("symmetric", [False, True])
def test_outside_negatives_equal_extra_ones(variant, symmetric):
    query, doc = torch.randn(70, 5, dtype=torch.float64), torch.randn(90, 5, dtype=torch.float64)
    weights = torch.rand(70, dtype=torch.float64).index_fill(0, torch.tensor(3), 0)

    def split(query, doc, scale):
        query, doc, scale = map(variant.to, (query, doc, scale))
        outside = (scale * F.normalize(query) @ F.normalize(doc[70:]).T).logsumexp(1)
        problem = Problem(query, doc[:70], scale, columns=70 if symmetric else 0)
        return ops.reduced(problem, Reduction(variant.to(weights), outside), variant.name).cpu()

    scale = torch.tensor(3.0, dtype=torch.float64)
    reference = exact(
        query, doc, scale=scale, weights=weights, symmetric=symmetric, reduction="sum"
    )
    torch.testing.assert_close(run(split, query, doc, scale=scale), reference)


def test_two_empty_sets_of_negatives_merge_to_nothing(variant):
    query, doc, ids = map(variant.to, (torch.randn(3, 4), torch.randn(3, 4), torch.ones(3).long()))
    leaves = [x.requires_grad_() for x in (query, doc, variant.to(torch.full((3,), -torch.inf)))]
    problem = Problem(query, doc, variant.to(torch.tensor(1.0)), None, None, ids, ids)
    loss = ops.reduced(problem, Reduction(outside=leaves[2]), variant.name)
    for value in loss, *torch.autograd.grad(loss, leaves):
        assert torch.equal(value, torch.zeros_like(value))


@pytest.mark.parametrize("needs", [0b00000, 0b00010, 0b01111])
@pytest.mark.parametrize("columns", [0, 5])
def test_opcheck(backend, columns, needs):
    query, doc, bias, ids = (
        torch.randn(5, 8),
        torch.randn(7, 8).half(),
        torch.randn(7),
        torch.arange(7) // 2,
    )
    problem = Problem(query, doc, torch.tensor(2.0), bias, None, ids[:5], ids, columns=columns)
    args = (*map(backend.to, problem), backend.name, needs)
    pos, neg, col_neg, *carry = torch.ops.fpsloss.scores(*args)
    upstream = map(torch.randn_like, (pos, neg, col_neg))
    calls = {
        torch.ops.fpsloss.scores: args,
        torch.ops.fpsloss.reduced: (*args, True, backend.to(torch.rand(5)), None),
    }
    if needs:
        calls[torch.ops.fpsloss.gradients] = (
            *args,
            *upstream,
            pos,
            neg,
            col_neg,
            (*carry, None)[0],
        )
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
