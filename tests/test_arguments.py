"""Bad input names its argument and what was received; the module holds its options."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import tensor

from fpsloss import FPSLoss, LogQEstimator, SigmoidLoss, TripletLoss, fps_loss, pair_ce_loss

QUERY, DOC = torch.eye(3, 4), torch.eye(5, 4)
IDS = torch.arange(3)

BAD = [
    ({"query": torch.ones(4)}, ValueError, r"query must have shape \[rows, D\].*\[4\]"),
    ({"doc": torch.ones(5, 6)}, ValueError, r"same D; got \[3, 4\] and \[5, 6\]"),
    ({"doc": torch.ones(2, 4)}, ValueError, r"doc must have a row for each query.*3 queries and 2"),
    ({"query": torch.ones(0, 4)}, ValueError, r"query must not be empty.*\[0, 4\]"),
    ({"doc": torch.ones(5, 0)}, ValueError, r"doc must not be empty.*\[5, 0\]"),
    ({"query": QUERY.long()}, TypeError, r"query must be a float32.*int64"),
    ({"query": QUERY.numpy()}, TypeError, r"query must be a float32.*ndarray"),
    ({"doc": DOC.to_sparse()}, TypeError, r"doc must be a dense tensor.*sparse"),
    ({"doc": DOC.to("meta")}, ValueError, r"doc must be on query's device, cpu; got meta"),
    ({"log_q": torch.ones(5, device="meta")}, ValueError, r"log_q must be on query's device"),
    ({"scale": torch.ones((), device="meta")}, ValueError, r"scale must be on query's device"),
    ({"doc_ids": torch.ones(5)}, TypeError, r"doc_ids must be an integer tensor.*float32"),
    ({"query_ids": IDS > 0}, TypeError, r"query_ids must be an integer tensor.*bool"),
    ({"doc_ids": IDS}, ValueError, r"doc_ids must have shape \[5\].*\[3\]"),
    ({"doc_ids": [1, 2, 3, 4, 5]}, TypeError, r"doc_ids must be a tensor.*list"),
    ({"weights": torch.ones(3, 1)}, ValueError, r"weights must have shape \[3\].*\[3, 1\]"),
    ({"relevance": torch.ones(5)}, ValueError, r"relevance must have shape \[3\].*\[5\]"),
    ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \[5\].*\[3\]"),
    ({"targets": tensor([0, 5, 1])}, ValueError, r"targets must be .*\[0, 5\); got 5"),
    ({"targets": tensor([0, -100, 1])}, ValueError, r"targets must be .*got -100"),
    ({"targets": IDS, "symmetric": True}, ValueError, r"targets cannot be combined with symmetric"),
    ({"targets": IDS, "query_ids": IDS}, ValueError, r"targets cannot be combined with query_ids"),
    ({"temperature": 0}, ValueError, r"temperature must be positive.*got 0"),
    ({"temperature": tensor([-0.5])}, ValueError, r"temperature must be positive; got -0.5"),
    (
        {"scale": 2.0, "temperature": 0.5},
        ValueError,
        r"not both; got scale=2.0 and temperature=0.5",
    ),
    ({"scale": torch.ones(2)}, ValueError, r"scale must be a number.*\[2\]"),
    ({"scale": "20"}, TypeError, r"scale must be a number.*'20'"),
    ({"reduction": "avg"}, ValueError, r"reduction must be one of mean, sum, none; got 'avg'"),
    ({"backend": "gpu"}, ValueError, r"backend must be one of auto, cpu.*got 'gpu'"),
    ({"symmetric": "no"}, TypeError, r"symmetric must be True or False; got 'no'"),
    ({"normalize": np.True_}, TypeError, r"normalize must be True or False; got a numpy.bool"),
    ({"negatives": torch.ones(3, 4)}, ValueError, r"negatives must have shape \[3, K, 4\]; got"),
    ({"negative_mask": IDS > 0}, ValueError, r"negative_mask was given without negatives"),
    ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must be in \[0, 1\]; got 1.5"),
    ({"equal_ids": "drop"}, ValueError, r"equal_ids must be one of mask, positive; got 'drop'"),
    ({"equal_ids": "positive"}, ValueError, r"needs doc_ids or query_ids"),
    ({"equal_ids": "positive", "log_q_on_positive": False}, ValueError, r"False cannot be comb"),
    ({"false_negative_margin": math.nan}, ValueError, r"false_negative_margin must be finite"),
    ({"false_negative_margin": 0, "label_smoothing": 0.1}, ValueError, r"with label_smoothing"),
    ({"false_negative_margin": 0, "equal_ids": "positive"}, ValueError, r"with equal_ids"),
    ({"doc_negatives": "yes"}, TypeError, r"doc_negatives must be True or False"),
    ({"matryoshka_dims": [4, 5]}, ValueError, r"matryoshka_dims must be at most D, 4; got 5"),
    ({"matryoshka_dims": [4, 0]}, ValueError, r"matryoshka_dims must be a positive integer"),
    ({"matryoshka_dims": 4}, TypeError, r"matryoshka_dims must be a list or tuple"),
    ({"matryoshka_weights": [1]}, ValueError, r"without matryoshka_dims"),
    ({"matryoshka_dims": [4], "matryoshka_weights": [1, 1]}, ValueError, r"each of 1 dims; got 2"),
    ({"group": True}, TypeError, r"group must be a torch.distributed process group.*True"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_argument(arguments, kind, message):
    with pytest.raises(kind, match=message):
        fps_loss(**{"query": QUERY, "doc": DOC} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": -1.0}, r"temperature must be positive.*-1.0"),
        ({"scale": 1.0, "temperature": 1.0}, "not both"),
        ({"reduction": "avg"}, "reduction must be one of"),
        ({"scale": -2.0, "learnable_scale": True}, r"learnable scale must be positive.*-2.0"),
        ({"scale": 200.0, "learnable_scale": True}, r"max_scale, 100.0; got 200.0"),
        ({"max_scale": 0}, "max_scale must be positive"),
    ],
)
def test_bad_module_option(arguments, message):
    with pytest.raises(ValueError, match=message):
        FPSLoss(**arguments)


@pytest.mark.parametrize("huge", [1e300, -1e39, 10**400], ids=["1e300", "-1e39", "10**400"])
def test_a_number_that_overflows_is_named(huge):
    calls = [
        ("scale", lambda: fps_loss(QUERY, DOC, scale=huge)),
        ("scale", lambda: pair_ce_loss(DOC, DOC, DOC, scale=huge)),
        ("bias", lambda: fps_loss(QUERY, DOC, bias=huge)),
        ("temperature", lambda: fps_loss(QUERY, DOC, temperature=huge)),
        ("temperature", lambda: fps_loss(QUERY, DOC, temperature=1 / huge)),
        ("false_negative_margin", lambda: fps_loss(QUERY, DOC, false_negative_margin=huge)),
        ("matryoshka_weights", lambda: FPSLoss(matryoshka_dims=[2], matryoshka_weights=[huge])),
        ("scale", lambda: FPSLoss(scale=huge)),
        ("temperature", lambda: FPSLoss(temperature=1 / huge)),
        ("bias", lambda: SigmoidLoss(bias=huge)),
        ("margin", lambda: TripletLoss(margin=huge)),
        ("half_life", lambda: LogQEstimator(8, half_life=1 / huge)),
    ]
    for name, call in calls:
        with pytest.raises(ValueError, match=f"{name} must be .*float32's range; got"):
            call()


def test_a_scale_may_be_as_large_as_its_dtype_allows():
    query, doc = torch.eye(2), torch.eye(2).flip(0)  # each row's loss is the scale
    assert fps_loss(query, doc, scale=10**20).item() == pytest.approx(1e20)
    assert fps_loss(query.double(), doc, scale=1e300).item() == pytest.approx(1e300)


def test_default_scales_and_spellings():
    query, doc = torch.randn(2, 6, 4)
    assert fps_loss(query, doc, normalize=False) == fps_loss(query, doc, normalize=False, scale=1)
    for spelling in (
        {"scale": 20},
        {"scale": np.float32(20)},
        {"scale": Fraction(20)},
        {"scale": tensor([[20.0]], dtype=torch.bfloat16)},
        {"temperature": 0.05},
        {"temperature": tensor(0.05)},
        {"targets": torch.arange(6, dtype=torch.int32)},
        {"relevance": torch.ones(6, dtype=torch.bool)},
    ):
        torch.testing.assert_close(fps_loss(query, doc, **spelling), fps_loss(query, doc))


def test_module_passes_everything_on():
    query, doc = torch.randn(3, 4), torch.randn(5, 4)
    static = {"temperature": 0.3, "normalize": False, "reduction": "none", "backend": "torch"}
    batch = {"bias": torch.randn(5), "log_q": torch.randn(5), "doc_ids": tensor([0, 1, 2, 0, 4])}
    batch |= {"weights": torch.rand(3), "relevance": tensor([1, 0, 1])}
    for symmetric, more in (True, {"query_ids": IDS // 2}), (False, {"targets": 4 - IDS}):
        expected = fps_loss(query, doc, symmetric=symmetric, **static, **batch, **more)
        assert torch.equal(
            FPSLoss(symmetric=symmetric, **static)(query, doc, **batch, **more), expected
        )


def test_learnable_scale_is_stored_as_its_logarithm():
    module = FPSLoss(scale=2.0, learnable_scale=True, normalize=False)
    assert module.state_dict() == {"log_scale": pytest.approx(math.log(2))}
    assert not FPSLoss().state_dict()
    module(torch.eye(2), torch.eye(2)).backward()
    assert module.log_scale.grad.item() == pytest.approx(-2 / (1 + math.exp(2)))


def test_capped_scale_can_come_down_but_not_go_up():
    module = FPSLoss(scale=2.0, learnable_scale=True, max_scale=3.0)
    module.log_scale.data.fill_(5)
    assert module.scale.item() == pytest.approx(3)
    right, wrong = torch.eye(2), torch.eye(2).flip(0)
    up, down = (
        torch.autograd.grad(module(right, doc), module.log_scale)[0] for doc in (right, wrong)
    )
    assert up == 0
    assert down.item() == pytest.approx(3 / (1 + math.exp(-3)))
