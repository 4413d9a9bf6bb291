"""The CPU kernel's 16-bit formats: when they are taken, and how much they round."""

import pytest
import torch
from reference import assert_as_accurate_as_eager, exact, run

from fpsloss import backends, fps_loss, positive_ranks, sigmoid_loss
from fpsloss._cpu import INSTRUCTION_SETS
from fpsloss.bench.dense import dense_loss, dense_sigmoid_loss
from fpsloss.bench.meters import error

TF32 = 2**-11  # what rounding an operand to it may cost


@pytest.fixture(params=["avx512_bf16", "avx512_vnni", "avx2"])
def isa(request, monkeypatch):
    if request.param not in INSTRUCTION_SETS:
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setattr(backends.load("cpu"), "instruction_set", request.param)
    return request.param


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def worst(ours, reference):
    return max(error(ours[name], reference[name]) for name in ("query", "doc"))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("m", "n", "d"), [(40, 333, 32), (601, 601, 100), (130, 131, 1024)])
def test_fp32_is_rounded_only_where_torch_allows_it(isa, precision, m, n, d, symmetric, reduction):
    query, doc = torch.randn(m, d), torch.randn(n, d) * torch.randn(n, 1).exp()
    options = {"symmetric": symmetric, "reduction": reduction}
    reference = exact(query, doc, **options)
    assert worst(run(fps_loss, query, doc, **options), reference) < 1e-5
    precision("high")
    assert 1e-5 < worst(run(fps_loss, query, doc, **options), reference) < 4 * TF32


@pytest.mark.parametrize(
    ("d", "options"),
    [(64, {"normalize": False}), (64, {"false_negative_margin": 0.0}), (31, {}), (1025, {})],
)
def test_what_integers_would_round_too_much_stays_in_fp32(isa, precision, d, options):
    query, doc = torch.randn(2, 50, d) / d**0.5
    before = run(fps_loss, query, doc, **options)
    precision("high")
    torch.testing.assert_close(run(fps_loss, query, doc, **options), before, rtol=0, atol=0)


def test_ranks_tell_apart_what_16_bits_cannot(isa):
    query = torch.randn(50, 64)
    doc = torch.randn(64) + 1e-4 * torch.randn(50, 64)
    with torch.autocast("cpu"):
        ranks = positive_ranks(query, doc)
    assert torch.equal(ranks, positive_ranks(query, doc))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("setting", ["autocast", "medium"])
def test_bf16_precision_beats_eager_under_autocast(isa, precision, setting, normalize):
    query, doc = torch.randn(2, 300, 70) / 8
    options = {"normalize": normalize, "scale": 20.0}
    reference = exact(query, doc, **options)
    with torch.autocast("cpu"):
        eager = worst(run(dense_loss, query, doc, **options), reference)
    precision("medium" if setting == "medium" else "highest")
    with torch.autocast("cpu", enabled=setting == "autocast"):
        ours = worst(run(fps_loss, query, doc, **options), reference)
    assert ours < eager
    assert (ours > 1e-5) == (normalize or isa == "avx512_bf16")


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("forward", "backward"), [("highest", "medium"), ("medium", "highest")])
def test_the_setting_may_change_before_backward(isa, precision, forward, backward, normalize):
    query, doc = torch.randn(2, 100, 64)
    options = {"normalize": normalize, "scale": 20.0, "reduction": "none"}
    query, wide = query.requires_grad_(), query.detach().double().requires_grad_()
    dense_loss(wide, doc.double(), **options).sum().backward()
    precision(forward)
    losses = fps_loss(query, doc, **options)
    precision(backward)
    losses.sum().backward()
    assert error(query.grad, wide.grad) < 4 * TF32


def test_fp16_rows_are_never_rounded_to_bf16(isa, precision):
    query, doc = torch.randn(2, 100, 64).half()
    before = run(fps_loss, query, doc, normalize=False)
    precision("medium")
    torch.testing.assert_close(run(fps_loss, query, doc, normalize=False), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["equal rows", "two clusters", "an outlier dimension"])
def test_half_rows_that_are_far_from_random(isa, kind, dtype):
    query, doc = torch.randn(2, 200, 64)
    if kind == "equal rows":
        doc[:150] = doc[0]
    elif kind == "two clusters":  # the positive's pull nearly cancels the negatives'
        query, doc = torch.randn(64) + 0.1 * query, torch.randn(64) + 0.1 * doc
    else:
        query[:, 0], doc[:, 0] = query[:, 0] + 50, doc[:, 0] + 50
    assert_as_accurate_as_eager(fps_loss, query.to(dtype), doc.to(dtype))


@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_the_largest_sums_fit_and_zero_rows_stay_zero(isa, precision, scale):
    """Rows along the axes make every product and every pull as large as it can be."""
    query, doc = torch.zeros(2, 200, 64)
    query[:100, 0], query[100:190, 1], doc[:, 0], doc[180:, 0], doc[5] = 1, -1, 1, -1, 0
    reference = run(fps_loss, query.double(), doc.double(), scale=scale)
    precision("high")
    assert worst(run(fps_loss, query, doc, scale=scale), reference) < 16 * TF32


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_integers_do_not_swallow_what_is_not_finite(isa, side, value):
    rows = torch.randn(2, 100, 64).half()
    rows[side, 70, 9] = value
    for name, result in run(fps_loss, *rows).items():
        assert result.isnan().any(), name


def test_sigmoid_gradients_far_below_one_keep_their_digits(isa, precision):
    query, doc = torch.randn(2, 200, 64)
    options = {"scale": torch.tensor(10.0), "bias": torch.tensor(-10.0)}
    reference = run(dense_sigmoid_loss, query, doc, cast=torch.Tensor.double, **options)
    precision("high")
    ours = run(sigmoid_loss, query, doc, **options)
    for name, value in reference.items():
        assert error(ours[name], value) < TF32, name
