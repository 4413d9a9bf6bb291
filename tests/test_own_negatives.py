"""The losses without in-batch negatives, against their formulas in fp64."""

import pytest
import torch
import torch.nn.functional as F

import fpsloss
from fpsloss import cosine_loss, pair_ce_loss, softmax_loss, triplet_loss

M, K, D = 9, 4, 5
RANKING = [softmax_loss, pair_ce_loss, triplet_loss]


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def similarity(query, docs, normalize):
    if normalize:
        query, docs = F.normalize(query, dim=-1), F.normalize(docs, dim=-1)
    return (query[:, None] * docs).sum(-1)


def assert_same(actual, expected, inputs):
    upstream = torch.randn_like(expected)
    ours, reference = ((x, *torch.autograd.grad(x, inputs, upstream)) for x in (actual, expected))
    torch.testing.assert_close(ours, reference)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("shape", [(M, K), (70,)], ids=["own", "pool"])
def test_softmax_loss(backend, shape, normalize):
    inputs = leaves((M, D), (M, D), (*shape, D), (), M, shape, M)
    query, doc, negatives, scale, log_q, negative_log_q, weights = inputs
    mask, doc_ids, ids = torch.rand(shape) < 0.6, torch.randint(4, (M,)), torch.randint(4, shape)
    pos = scale * similarity(query, doc[:, None], normalize) - log_q[:, None]
    neg = scale * similarity(query, negatives, normalize) - negative_log_q
    logits = torch.cat([pos, neg.masked_fill(~mask | (ids == doc_ids[:, None]), -torch.inf)], 1)
    options = {"scale": scale, "log_q": log_q, "negative_log_q": negative_log_q, "weights": weights}
    options |= {"negative_mask": mask, "doc_ids": doc_ids, "negative_ids": ids}
    actual = softmax_loss(
        *map(backend.to, inputs[:3]),
        **{name: backend.to(value) for name, value in options.items()},
        normalize=normalize,
        reduction="none",
        backend=backend.name,
    )
    assert_same(actual.cpu(), -logits.log_softmax(1)[:, 0] * weights, inputs)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("loss", "options", "formula"),
    [
        (pair_ce_loss, {}, lambda gap: -F.logsigmoid(gap)),
        (pair_ce_loss, {"temperature": 0.25}, lambda gap: -F.logsigmoid(4 * gap)),
        (triplet_loss, {"margin": 0.3}, lambda gap: (0.3 - gap).clamp(min=0)),
    ],
)
def test_pairwise_losses(loss, options, formula, normalize):
    query, doc, negatives = inputs = leaves((M, D), (M, D), (M, K, D))
    mask, weights = torch.rand(M, K) < 0.6, torch.rand(M, dtype=torch.float64)
    mask[0], options = False, options | {"normalize": normalize}

    def pairs():
        pos = similarity(query, doc[:, None], normalize)
        return formula(pos - similarity(query, negatives, normalize))

    assert_same(loss(*inputs, **options), pairs().mean(), inputs)
    one = loss(query, doc, negatives[:, 0], reduction="sum", **options)
    assert_same(one, pairs()[:, 0].sum(), inputs)
    rows = (pairs() * mask).sum(1) / mask.sum(1).clamp(min=1)
    masked = loss(*inputs, negative_mask=mask, weights=weights, **options)
    assert_same(masked, (rows * weights).sum() / weights.sum(), inputs)


def test_cosine_loss():
    inputs = leaves((M, D), (M, D))
    expected = (1 - F.cosine_similarity(*inputs)) ** 2
    assert_same(cosine_loss(*inputs, reduction="none"), expected, inputs)


@pytest.mark.parametrize("loss", RANKING)
def test_gradcheck(loss):
    assert torch.autograd.gradcheck(loss, leaves((3, 2), (3, 2), (3, 2, 2)))


def test_zero_and_tiny_rows_have_the_kernels_gradient():
    query, doc = torch.randn(2, 4, D, dtype=torch.float64)
    query[0], doc[1], query[2], doc[3] = 0, 0, query[2] * 1e-14, doc[3] * 1e-14
    inputs = [query.requires_grad_(), doc.requires_grad_()]
    others = torch.stack([doc.roll(k, 0) for k in (1, 2, 3)], 1)
    assert_same(softmax_loss(query, doc, others), fpsloss.fps_loss(query, doc), inputs)


def test_a_second_derivative_raises():
    query, doc = leaves((M, D), (M, D))
    (gradient,) = torch.autograd.grad(cosine_loss(query, doc), query, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("loss", RANKING)
def test_padding_and_dropped_rows_may_hold_nan(loss):
    clean = leaves((M, D), (M, D), (M, K, D))
    mask, relevance = torch.rand(M, K) < 0.6, torch.arange(M) % 3
    dirty = [x.detach().clone() for x in clean]
    for x in dirty:
        x[relevance == 0] = torch.nan
    dirty[2][~mask] = torch.nan
    results = []
    for inputs in clean, [x.requires_grad_() for x in dirty]:
        value = loss(*inputs, negative_mask=mask, relevance=relevance)
        results.append((value, *torch.autograd.grad(value, inputs)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("loss", "shape"), [*((loss, (M, 0, D)) for loss in RANKING), (softmax_loss, (0, D))]
)
def test_no_negatives_give_no_loss(loss, shape):
    inputs = leaves((M, D), (M, D), shape)
    value = loss(*inputs)
    assert not any(x.any() for x in (value, *torch.autograd.grad(value, inputs)))


@pytest.mark.parametrize("loss", RANKING)
def test_half_inputs_are_computed_in_fp32_under_autocast_too(loss):
    inputs = [torch.randn(shape).bfloat16() for shape in ((M, D), (M, D), (M, K, D))]
    inputs[0][0] = 0
    with torch.autocast("cpu"):
        value = loss(*inputs)
    torch.testing.assert_close(value, loss(*(x.double() for x in inputs)).float())


@pytest.mark.parametrize(
    ("module", "loss", "options"),
    [
        (fpsloss.SoftmaxLoss, softmax_loss, {}),
        (fpsloss.SoftmaxLoss, softmax_loss, {"scale": 3.0, "normalize": False}),
        (fpsloss.PairCELoss, pair_ce_loss, {}),
        (fpsloss.PairCELoss, pair_ce_loss, {"temperature": 0.5, "normalize": False}),
        (fpsloss.TripletLoss, triplet_loss, {"margin": 1.0, "normalize": False}),
        (fpsloss.CosineLoss, cosine_loss, {}),
    ],
)
def test_compiled_modules_pass_everything_on(module, loss, options):
    torch.compiler.reset()
    inputs, batch = leaves((M, D), (M, D)), {"weights": torch.rand(M), "relevance": torch.randn(M)}
    if loss is not cosine_loss:
        inputs += leaves((M, K, D))
        batch["negative_mask"] = torch.rand(M, K) < 0.6
    module = torch.compile(module(reduction="none", **options), fullgraph=True, backend="aot_eager")
    expected = loss(*inputs, reduction="none", **options, **batch)
    assert_same(module(*inputs, **batch), expected, inputs)


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        (softmax_loss, {"negatives": torch.ones(2, K, D)}, r"\[9, K, 5\] or \[K, 5\].*\[2, 4, 5\]"),
        (triplet_loss, {"negatives": torch.ones(2, D)}, r"\[9, K, 5\] or \[9, 5\].*\[2, 5\]"),
        (pair_ce_loss, {"doc": torch.ones(10, D)}, "9 queries and 10 docs"),
        (pair_ce_loss, {"negative_mask": torch.ones(M, K)}, "negative_mask must be a bool"),
        (softmax_loss, {"negative_mask": torch.ones(M) > 0}, r"must have shape \[9, 4\]"),
        (softmax_loss, {"doc_ids": torch.arange(M)}, "both doc_ids and negative_ids"),
        (triplet_loss, {"margin": torch.nan}, "margin must be finite"),
    ],
)
def test_bad_argument(loss, arguments, message):
    good = {"query": torch.ones(M, D), "doc": torch.ones(M, D), "negatives": torch.ones(M, K, D)}
    with pytest.raises((TypeError, ValueError), match=message):
        loss(**good | arguments)


def test_a_changing_margin_compiles_once():
    torch.compiler.reset()
    compiled = torch.compile(triplet_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    query, doc, negatives = torch.eye(3), torch.eye(3).roll(1, 0), torch.eye(3).roll(2, 0)
    for step, margin in enumerate([0.1, 0.2, 0.3]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert compiled(query, doc, negatives, margin=margin).item() == pytest.approx(margin)
