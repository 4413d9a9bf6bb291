"""Unit rows and a query's cosines with its own docs, on the C++ kernel and in torch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fpsloss import backends
from fpsloss.bench.meters import error
from fpsloss.losses import linear


@pytest.fixture(params=["kernel", "torch"], autouse=True)
def _route(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(linear, "_kernel", lambda *_: None)


def results(function, inputs, upstream):
    value = function(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    return value, *torch.autograd.grad(value, wanted, upstream.to(value).expand_as(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("shape", [(1, 2), (9, 33), (5, 3, 17), (700, 4, 48)])
def test_cosines(shape, frozen, dtype):
    rows = torch.randn(shape[0], shape[-1], dtype=dtype), 30 * torch.randn(shape, dtype=dtype)
    ours, wide = (
        [x.to(kind, copy=True).requires_grad_(k != frozen) for k, x in enumerate(rows)]
        for kind in (dtype, torch.float64)
    )
    upstream = torch.randn(shape[1:-1])  # of stride 0 along the rows

    def formula(query, docs):
        return F.cosine_similarity(query if docs.ndim == 2 else query[:, None], docs, dim=-1)

    actual = results(lambda query, docs: linear.paired(query, docs, True, dtype), ours, upstream)
    for x, reference in zip(actual, results(formula, wide, upstream), strict=True):
        assert error(x, reference) < 64 * torch.finfo(dtype).eps


@pytest.mark.parametrize("size", [1e-14, 1.0, 1e15])
def test_unit_rows(size):
    x, upstream = torch.randn(3000, 37) * size, torch.randn(3000, 37)
    actual = results(lambda x: linear.rows(x, True, x.dtype), [x.requires_grad_()], upstream)
    expected = results(F.normalize, [x.detach().double().requires_grad_()], upstream)
    assert max(map(error, actual, expected)) < 1e-6


def test_a_zero_row_is_divided_by_one():
    query, doc = torch.zeros(1, 2, requires_grad=True), torch.tensor([[3.0, 4.0]])
    cosine = linear.paired(query, doc, True, torch.float32)
    assert cosine.item() == 0
    torch.testing.assert_close(torch.autograd.grad(cosine, query)[0], doc / 5)


def test_the_kernel_takes_rows_whose_product_overflows():
    query, docs = torch.randn(9, 40), torch.randn(9, 3, 40)
    expected = F.cosine_similarity(query[:, None], docs, dim=-1)
    torch.testing.assert_close(backends.load("cpu").cosines(query * 1e25, docs * 1e25), expected)


def test_the_kernel_takes_zeros_with_no_memory():
    query, doc = torch.randn(2, 3, 4)
    upstream = torch._efficientzerotensor(3)  # as the backward of sgn() gives
    gradients = backends.load("cpu").cosine_gradients(query, doc, upstream, (True, True))
    assert not torch.stack(gradients).any()


def test_saved_rows_may_come_back_in_another_layout():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 8), (5, 3, 8))]
    cosines, upstream = partial(linear.paired, normalize=True, dtype=torch.float32), torch.randn(3)
    expected = results(cosines, inputs, upstream)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        torch.testing.assert_close(results(cosines, inputs, upstream), expected)


def test_a_second_derivative_raises():
    query, doc = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    cosines = linear.paired(query, doc, True, torch.float32)
    (gradient,) = torch.autograd.grad(cosines.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()
