"""The trainer's parts, on data small enough to work out by hand."""

import pytest
import torch

pd = pytest.importorskip("pandas")

from fpsloss.twotower import search  # noqa: E402
from fpsloss.twotower.data import Interactions  # noqa: E402
from fpsloss.twotower.evaluation import popularity, recall  # noqa: E402
from fpsloss.twotower.training import TrainConfig, Trainer  # noqa: E402


def log(rows):
    return Interactions.from_frame(pd.DataFrame(rows, columns=["q", "d", "t"]), "q", "d", "t")


def pairs(data):
    return list(
        zip(data.query_ids[data.queries.numpy()], data.doc_ids[data.docs.numpy()], strict=True)
    )


def test_hold_out_takes_each_querys_newest_rows():
    rows = [
        ("a", "w", 9),
        ("b", "x", 0),
        ("a", "x", 1),
        ("a", "y", 2),
        ("b", "z", 1),
        ("c", "x", 20),
    ]
    train, test = log(rows).hold_out(0.5)
    assert pairs(train) == [("b", "x"), ("a", "x"), ("a", "y"), ("c", "x")]
    assert pairs(test) == [("b", "z"), ("a", "w")]


def test_bad_frames_name_the_column():
    with pytest.raises(ValueError, match="column 'd' is empty in 1 rows"):
        log([("a", None, 0)])
    with pytest.raises(ValueError, match="no column 'q'; found user"):
        Interactions.from_frame(pd.DataFrame({"user": [1]}), "q", "d", "t")


@pytest.mark.parametrize("block", [4, 1 << 20])
def test_top_k_leaves_out_seen_docs(monkeypatch, block):
    monkeypatch.setattr(search, "BLOCK_SCORES", block)
    seen = log([(1, 0, 0), (0, 2, 0), (1, 1, 0)])
    _, docs = search.top_k(torch.ones(2, 1), torch.tensor([[1.0], [2], [3]]), 4, seen)
    assert docs.tolist() == [[1, 0, -1, -1], [2, -1, -1, -1]]


def test_recall_averages_over_queries():
    data = log([(0, 3, 0), (2, 0, 0), (0, 2, 1), (0, 0, 1), (1, 3, 1), (0, 1, 1)])
    seen, held_out = data[torch.arange(2)], data[torch.arange(2, 6)]
    found = recall(torch.ones(3, 1), torch.arange(4.0)[:, None], 2, seen, held_out)
    assert found == pytest.approx((2 / 3 + 1) / 2)


def test_ties_do_not_flatter_a_constant_model():
    data = log([(0, doc, doc) for doc in range(100)])
    nothing = data[torch.arange(0)]
    for first in 0, 90:
        held_out = data[torch.arange(first, first + 10)]
        assert recall(torch.ones(1, 1), torch.ones(100, 1), 10, nothing, held_out) <= 0.1


def test_training_finds_groups_that_popularity_cannot_and_repeats():
    rows = [
        (q, q % 8 * 10 + int(d), t) for q in range(80) for t, d in enumerate(torch.randperm(10))
    ]
    train, test = log(rows).hold_out(0.2)
    trainers = [Trainer(train, TrainConfig(dim=8, batch_size=128, epochs=40)) for _ in range(2)]
    losses = [list(trainer.epochs()) for trainer in trainers]
    assert losses[0] == losses[1]
    assert recall(*trainers[0].embed(), 2, train, test) > 0.9
    assert recall(*popularity(train), 2, train, test) < 0.2


def test_a_diverged_run_stops():
    trainer = Trainer(log([(0, 0, 0), (1, 1, 0)]), TrainConfig(learning_rate=float("inf")))
    with pytest.raises(FloatingPointError, match="the loss became nan in epoch 2"):
        list(trainer.epochs())
