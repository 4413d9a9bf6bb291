"""What the gradients must satisfy, beyond matching a formula."""

import itertools

import pytest
import torch
from reference import exact, run

from fpsloss.bench.dense import dense_loss

OPTIONS = {
    "plain": {},
    "dot": {"normalize": False, "reduction": "sum"},
    "none": {"reduction": "none"},
    "symmetric": {"symmetric": True, "query_ids": torch.tensor([1, 2, 1, 3])},
    "symmetric none": {"symmetric": True, "reduction": "none"},
    "targets": {"targets": torch.tensor([5, 0, 5, 2]), "doc_ids": torch.tensor([0, 1, 2, 0, 4, 1])},
    "weights": {"weights": torch.tensor([1, -0.5, 2, 3]), "relevance": torch.tensor([1, 1, 0, 2])},
}


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_gradcheck(backend, options):
    def loss(query, doc, scale, bias):
        return backend.loss(query, doc, scale=scale, bias=bias, **options)

    # The interpreter is too slow for every column of the Jacobian.
    fast = backend.name == "triton" and backend.device.type == "cpu"
    assert torch.autograd.gradcheck(loss, doubles((4, 3), (6, 3), (), (6,)), fast_mode=fast)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gradcheck_of_temperature_log_q_and_weights(backend, reduction):
    query, doc, log_q = doubles((3, 2), (3, 2), (3,))
    temperature = torch.tensor([0.7], dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([0.5, 0.0, 2.0], dtype=torch.float64, requires_grad=True)

    def loss(temperature, log_q, weights):
        options = {"temperature": temperature, "log_q": log_q, "weights": weights}
        return backend.loss(query.detach(), doc.detach(), reduction=reduction, **options)

    assert torch.autograd.gradcheck(loss, (temperature, log_q, weights))


@pytest.mark.parametrize("options", ["plain", "none", "symmetric", "targets"])
def test_any_inputs_may_be_frozen(backend, options):
    query, doc, scale, bias = doubles((4, 3), (6, 3), (), (6,))
    values = {"query": query, "doc": doc, "scale": scale, "bias": bias}
    reference = exact(**values, **OPTIONS[options])
    for count in range(1, 4):
        for names in itertools.combinations(values, count):
            inputs = {k: v.detach().requires_grad_(k in names) for k, v in values.items()}
            backend.loss(**inputs, **OPTIONS[options]).sum().backward()
            for name in names:
                torch.testing.assert_close(inputs[name].grad, reference[name])


@pytest.mark.parametrize("symmetric", [False, True])
def test_cosine_gradient_is_orthogonal_and_shrinks_with_the_norm(backend, symmetric):
    query, doc = torch.randn(50, 24), torch.randn(70, 24)
    stretch = {
        "query": torch.logspace(-2, 2, 50)[:, None],
        "doc": torch.logspace(1, -1, 70)[:, None],
    }
    base = run(backend.loss, query, doc, scale=5.0, symmetric=symmetric)
    longer = run(
        backend.loss, query * stretch["query"], doc * stretch["doc"], scale=5.0, symmetric=symmetric
    )
    for name, x in ("query", query), ("doc", doc):
        assert base[name].norm(dim=1).min() > 0
        assert torch.cosine_similarity(base[name], x, eps=0).abs().max() < 1e-5
        torch.testing.assert_close(longer[name] * stretch[name], base[name], rtol=1e-4, atol=1e-7)


def test_zero_row_has_cosine_zero_and_norm_one(backend):
    query, doc = doubles((3, 4), (3, 4))
    query, doc = (
        query.detach().index_fill(0, torch.tensor(1), 0),
        doc.detach().index_fill(0, torch.tensor(2), 0),
    )

    def by_hand(query, doc):
        query, doc = (x / torch.where(x.any(1), x.norm(dim=1), 1)[:, None] for x in (query, doc))
        return dense_loss(query, doc, normalize=False)

    torch.testing.assert_close(run(backend.loss, query, doc), run(by_hand, query, doc))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_scalar_bias_has_a_zero_gradient(backend, shape):
    query, doc = torch.randn(2, 5, 3)
    result = run(backend.loss, query, doc, bias=torch.full(shape, 3.0))
    assert torch.equal(result["bias"], torch.zeros(shape))
    assert result["loss"] == backend.loss(query, doc) == backend.loss(query, doc, bias=3.0)


def test_query_and_doc_may_be_one_tensor(backend):
    (x,) = doubles((5, 3))
    gradients = [
        torch.autograd.grad(loss(x, x, scale=2.0), x) for loss in (backend.loss, dense_loss)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivative_raises(backend, reduction):
    query, doc = doubles((3, 2), (3, 2))
    loss = backend.loss(query, doc, reduction=reduction).sum()
    (gradient,) = torch.autograd.grad(loss, query, create_graph=True)
    torch.testing.assert_close(gradient, exact(query, doc, reduction=reduction)["query"])
    with pytest.raises(RuntimeError, match=r"no second derivative.*create_graph"):
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize("options", ["plain", "symmetric none", "targets"])
def test_same_input_gives_same_bits(variant, options):
    options = dict(OPTIONS[options])
    if "targets" in options:
        options = {"targets": torch.randint(3, (150,))}
    query, doc, scale = torch.randn(150, 20), torch.randn(600, 20), torch.tensor(9.0)
    first, *rest = (
        run(variant.loss, query.clone(), doc.clone(), scale=scale, **options) for _ in range(3)
    )
    for other in rest:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
