"""Values and gradients against the dense formula, over seeded shapes and mixes of options."""

import random

import pytest
import torch
from reference import FLOATS, assert_as_accurate_as_eager, exact, run

from fpsloss import fps_loss
from fpsloss.bench.dense import dense_loss
from fpsloss.bench.meters import error


def draw(seed, dtype):
    """Sizes around the tiles' edges, and each option with some chance."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    m = pick.choice([5, 16, 17, 63, 64, 65, 97, 129, 200, 260])
    n = m + pick.choice([0, 0, 1, 31, 400])
    d = pick.choice([3, 8, 17, 32, 33, 64, 100, 130, 300])
    options = {"normalize": pick.random() < 0.7, "reduction": pick.choice(["mean", "sum", "none"])}
    scale = pick.choice([1.0, 20.0, -7.0, 100.0 if dtype != torch.float16 else 40.0])
    options["scale"] = torch.tensor(scale if options["normalize"] else scale / d / 2)
    if pick.random() < 0.3:
        n = pick.choice([7, 50, n])
        options["targets"] = torch.randint(n, (m,))
    else:
        options["symmetric"] = pick.random() < 0.4
        if pick.random() < 0.3:
            options["query_ids"] = torch.randint(m, (m,)) - 3
    extras = {
        "bias": torch.randn(n),
        "log_q": -3 * torch.rand(n),
        "doc_ids": torch.randint(n, (n,)) << pick.choice([0, 32]),
        "weights": torch.rand(m) + 0.1,
        "relevance": torch.arange(m) % 4 - 1.0,
    }
    options |= {name: value for name, value in extras.items() if pick.random() < 0.3}
    options["upstream"] = torch.randn(m if options["reduction"] == "none" else ())
    if dtype == torch.float64:
        options = {
            k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v
            for k, v in options.items()
        }
    return torch.randn(m, d).to(dtype), torch.randn(n, d).to(dtype), options


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_mixes_of_options(variant, dtype, seed):
    query, doc, options = draw(100 * FLOATS.index(dtype) + seed, dtype)
    assert_as_accurate_as_eager(variant.loss, query, doc, **options)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "d"), [(2, 2, 2), (1, 9, 100), (100, 100, 1), (40, 70, 4096), (70, 1300, 48)]
)
def test_extreme_shapes(variant, m, n, d, dtype, symmetric):
    query, doc = torch.randn(m, d).to(dtype), torch.randn(n, d).to(dtype)
    # In one dimension a cosine is a sign, and has no gradient to compare.
    options = {"scale": 3.0, "normalize": d > 1, "symmetric": symmetric}
    assert_as_accurate_as_eager(variant.loss, query, doc, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 5e-5), (torch.bfloat16, 2e-2)], ids=str
)
def test_confident_model_keeps_its_digits(backend, dtype, limit, symmetric, reduction):
    doc = torch.randn(256, 128)
    query, doc = (doc + 0.3 * torch.randn_like(doc)).to(dtype), doc.to(dtype)
    options = {"symmetric": symmetric, "reduction": reduction}
    ours, reference = run(backend.loss, query, doc, **options), exact(query, doc, **options)
    assert reference["loss"].max() < 1e-4
    # Logits near 19 are good to 1e-5 in fp32, and only the sine of a pair's angle, 0.3, survives
    # the projection. Eager PyTorch is left with the rounding of p - 1.
    assert error(run(dense_loss, query, doc, **options)["query"], reference["query"]) > 10 * limit
    for name, value in reference.items():
        assert error(ours[name], value) < limit, name


@pytest.mark.parametrize("unsure", [[], [0], [299]])
def test_vanishing_gradients_survive_a_half_precision_panel(variant, unsure):
    """They are about 1e-15, but for one row that a later or earlier panel may hold."""
    doc = torch.randn(300, 128)
    query = doc + 0.3 * torch.randn_like(doc)
    query[unsure] += 0.5 * torch.randn(128)
    inputs = {"query": query.bfloat16(), "doc": doc.bfloat16(), "bias": torch.zeros(300)}
    ours, reference = run(variant.loss, **inputs, scale=45.0), exact(**inputs, scale=45.0)
    assert reference["query"].abs().max() < 1e-9
    for name, value in reference.items():
        assert (ours[name] - value).norm() < 2**-7 * value.norm(), name


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("d", [128, 300])
def test_embeddings_that_share_a_direction(variant, d, symmetric):
    """The positive's pull nearly cancels the negatives', so it must not be rounded to bf16."""
    query, doc = ((torch.randn(d) + 0.1 * torch.randn(2, 256, d)) / d**0.5).bfloat16()
    options = {"scale": 1.0, "normalize": False, "symmetric": symmetric}
    options |= {"weights": torch.rand(256) + 1}
    ours, reference = run(variant.loss, query, doc, **options), exact(query, doc, **options)
    assert (ours["query"] - reference["query"]).norm() < 2**-7 * reference["query"].norm()


def test_a_column_far_below_every_row_maximum(variant):
    """At scale 100 its exponentials vanish under the rows' shifts, yet it has a softmax."""
    query = torch.tensor([1.0, 0, 0]) + 0.05 * torch.randn(40, 3)
    doc = torch.tensor([1.0, 0, 0]) + 0.05 * torch.randn(40, 3)
    doc[7] *= -1
    assert_as_accurate_as_eager(variant.loss, query, doc, scale=100.0, symmetric=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("low", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropped_columns_equal_absent_ones(variant, dtype, low, reduction):
    query, doc = torch.randn(40, 32).to(dtype), torch.randn(340, 32).to(dtype)
    bias = torch.zeros(340).index_fill(0, torch.arange(300), low)
    options = {"targets": torch.arange(300, 340), "bias": bias, "reduction": reduction}
    ours = run(variant.loss, query, doc, **options)
    reference = exact(query, doc[300:], reduction=reduction)
    assert not ours["doc"][:300].any()
    assert not ours["bias"][:300].any()
    ours["doc"] = ours["doc"][300:]
    for name, value in reference.items():
        assert error(ours[name], value) < (2e-5 if dtype == torch.float32 else 2e-2), name


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_at_a_large_d_survive_a_first_backward(variant, dtype, symmetric):
    """What forward carries over to backward must come out of one backward unchanged."""
    query, doc = torch.randn(70, 260).to(dtype), torch.randn(130, 260).to(dtype)

    def used_once_already(query, doc, **options):
        rows = variant.loss(query, doc, **options)
        torch.autograd.grad(rows[0], (query, doc), retain_graph=True)
        return rows

    options = {"symmetric": symmetric, "reduction": "none", "upstream": torch.randn(70)}
    assert_as_accurate_as_eager(used_once_already, query, doc, **options)


def test_scale_zero_has_a_gradient(variant):
    query, doc = torch.randn(20, 8), torch.randn(30, 8)
    assert_as_accurate_as_eager(variant.loss, query, doc, scale=torch.tensor(0.0))


@pytest.mark.parametrize("size", [1e-14, 1e-6, 1e15])
def test_tiny_and_huge_rows(variant, size):
    """1e-14 is below eps, where F.normalize divides by eps and stops projecting."""
    query, doc = torch.randn(20, 8) * size, torch.randn(30, 8) * size
    assert_as_accurate_as_eager(variant.loss, query, doc)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_cpu_norms_neither_overflow_nor_vanish(size):
    query, doc, bias = torch.randn(9, 8), torch.randn(9, 8), torch.randn(9)
    doc[0] *= size
    ours, reference = run(fps_loss, query, doc, bias=bias), exact(query, doc, bias=bias)
    for name, value in reference.items():
        assert error(ours[name], value) < 1e-5, name


def test_ids_are_compared_in_all_64_bits(variant):
    ids = torch.tensor([0, 1 << 32, -(1 << 63), (1 << 63) - 1, -1, 1 << 32, 0])
    zeros = torch.zeros(7, 2)
    rows = variant.loss(zeros[:5], zeros, doc_ids=ids, reduction="none")
    torch.testing.assert_close(rows.exp(), torch.tensor([6.0, 6, 7, 7, 7]))


def test_extra_negatives_have_no_query_id(variant):
    zeros = torch.zeros(5, 2)
    rows = variant.loss(zeros[:3], zeros, query_ids=torch.tensor([0, 0, -1]), reduction="none")
    torch.testing.assert_close(rows.exp(), torch.tensor([4.0, 4, 5]))
