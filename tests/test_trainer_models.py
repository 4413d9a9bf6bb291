"""Each tower and loss learns, and a run serves what it learned."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("duckdb")

import pandas as pd
from logs import QUICK, groups

from fpsloss.twotower import InputError, Run, train
from fpsloss.twotower.batches import Batch
from fpsloss.twotower.objective import Objective
from fpsloss.twotower.validation import Validation

TRAIN, TEST = groups()
ITEMS = pd.DataFrame(
    [
        (f"i{g}-{i}", f"g{g}", f"any|t{g // 2}", g % 2, f"No. {i}")
        for g in range(8)
        for i in range(11)
    ],
    columns=["item", "group", "tags", "odd", "title"],
)


def recall(run, k=2):
    return run.evaluate(TEST, k)["model"]["recall"]


@pytest.fixture(scope="module")
def run():
    return train(TRAIN, None, QUICK, query={"id": False})


@pytest.mark.parametrize(
    "settings",
    [
        {"query.tower": "id", "epochs": 12},
        {"query.tower": "transformer", "query.history": 8, "lr": 0.02, "epochs": 12},
        {"query.share": True, "query.id": True, "loss.learnable_scale": True},
        {"loss.similarity": "dot"},
        {"loss.name": "softmax", "loss.sampling": "popularity"},
        {"loss.name": "pair_ce", "loss.sampling": "mixed"},
        {"loss.name": "triplet"},
        {"loss.name": "sigmoid"},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_training_finds_groups_that_popularity_cannot(settings):
    found = train(TRAIN, None, QUICK | {"validation.share": 0} | settings).evaluate(TEST, 2)
    assert found["model"]["recall"] > 0.9
    assert found["popularity"]["recall"] < 0.1


def test_the_cosine_loss_pulls_pairs_together():
    epochs = train(TRAIN, None, QUICK, loss={"name": "cosine"}).metrics["epochs"]
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 4


@pytest.mark.parametrize(
    "columns", [{"categorical": ["group"]}, {"multi": ["tags"], "numeric": ["odd"]}], ids=str
)
def test_features_place_a_doc_that_the_log_never_names(tmp_path, columns):
    settings = QUICK | {"doc": {"tower": "features", **columns}, "lr": 0.02, "epochs": 10}
    trained = train(TRAIN, tmp_path, settings, doc_table=ITEMS, validation={"share": 0})
    run = Run.load(tmp_path)
    assert set(run.recommend(3, queries=["u3"])["doc_id"]) == {
        *TEST.item[TEST.user == "u3"],
        "i3-10",
    }
    assert torch.equal(run.vectors("query"), trained.vectors("query"))
    assert run.titles("doc")[run.ids("doc").get_loc("i3-10")] == "No. 10"


def test_text_towers_answer_a_new_text(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "my", "the", "is", "gone", "card", "pin", "cash"]
    transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape = transformers.BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    transformers.BertModel(shape).save_pretrained(tmp_path / "bert")
    asks = "my {}", "the {} is gone", "{} gone"
    pairs = [(ask.format(word), word) for word in words[-3:] for ask in asks] * 10
    tower = {"tower": "text", "encoder": str(tmp_path / "bert")}
    settings = QUICK | {"query": tower | {"share": True}, "doc": tower, "batch_size": 16}
    settings |= {"encoder_lr": 0.01, "epochs": 8, "validation.share": 0}
    train(pd.DataFrame(pairs, columns=["question", "answer"]), tmp_path / "run", settings)
    (tmp_path / "bert").rename(tmp_path / "gone")  # the run holds all that it needs
    run = Run.load(tmp_path / "run")
    texts = ["my pin is gone", "the cash", "my card"]
    assert run.recommend(1, texts=texts)["doc_id"].tolist() == ["pin", "cash", "card"]
    test = pd.DataFrame({"question": texts, "answer": ["pin", "cash", "card"]})
    assert run.evaluate(test, 1)["model"]["recall"] == 1


def test_any_module_is_a_tower(tmp_path):
    def tower(ids):
        return torch.nn.Sequential(torch.nn.Embedding(len(ids), 8), torch.nn.Linear(8, 16))

    trained = train(
        TRAIN, tmp_path, QUICK, doc_tower=tower, lr=0.1, epochs=20, validation={"share": 0}
    )
    assert recall(trained) > 0.9
    assert torch.equal(Run.load(tmp_path, doc_tower=tower).vectors("doc"), trained.vectors("doc"))
    with pytest.raises(InputError, match="pass it as doc_tower="):
        Run.load(tmp_path)


def test_the_newest_period_decides_what_is_recommended():
    rows = [(t % 500, f"{'old' if t < 3000 else 'new'}{t * 7 % 101}", t) for t in range(4000)]
    frame = pd.DataFrame(rows, columns=["user", "item", "time"])
    top = train(frame, None, QUICK, batch_size=512).recommend(5)
    assert top["doc_id"].str.startswith("new").mean() > 0.95


def test_the_final_model_learns_from_the_validation_rows():
    late, _ = groups(16, "late-")
    frame = pd.concat([TRAIN, late]).assign(time=range(len(TRAIN) + len(late)))
    frame = pd.concat([frame, TEST[:4].assign(time=10**6)])
    run = train(frame, None, QUICK, validation={"share": 0.18, "split": "time"})
    assert [run.metrics["epochs"][i]["examples"] for i in (0, -1)] == [634, len(frame)]
    assert run.recommend(1, history=late.item[:5])["doc_id"][0].startswith("late-i0")


SKEWED = pd.concat([TRAIN, pd.DataFrame({"user": TRAIN.user.unique(), "item": "hit"})[:60]])


@pytest.mark.parametrize(("similarity", "prior"), [("cosine", 0), ("cosine", 0.3), ("dot", 0)])
def test_scores_are_the_similarity_that_training_used(similarity, prior):
    run = train(SKEWED, None, QUICK, loss={"similarity": similarity, "prior": prior})
    top = run.recommend(3, keep_seen=True)
    query = torch.tensor(run.embed("query", raw=True).loc[top["query_id"]].to_numpy())
    doc = torch.tensor(run.embed("doc", raw=True).loc[top["doc_id"]].to_numpy())
    want = (query * doc).sum(1) if similarity == "dot" else torch.cosine_similarity(query, doc)
    counts = SKEWED.item.value_counts()
    want += prior * torch.tensor((counts / counts.mean() + 0.5)[top["doc_id"]].to_numpy()).log()
    torch.testing.assert_close(torch.tensor(top["score"].to_numpy()), want)
    served = run.embed("query").loc[top["query_id"]].to_numpy() * run.embed().loc[top["doc_id"]]
    torch.testing.assert_close(torch.tensor(served.sum(axis=1).to_numpy()), want)


@pytest.mark.parametrize("name", ["fps", "pair_ce"])
def test_the_loss_is_taken_over_the_scores_that_are_served(name):
    loss = {"name": name, "prior": 0.3, "log_q": False, "mask_duplicates": False, "negatives": 1}
    model = train(SKEWED, None, QUICK, epochs=1, loss=loss).model
    docs, query = torch.tensor([0, 5, 9, 0]), torch.randn(2, 16)
    batch = Batch({}, None, torch.arange(2), docs, torch.zeros(4))
    found = Objective(model.config.loss)(query, model.doc(docs), batch, model)
    logits = model.config.loss.scale * model.scoring("query", query) @ model.scoring_docs()[docs].T
    want = F.cross_entropy(logits, torch.arange(2))
    if name == "pair_ce":
        want = F.softplus(logits[:, 2:].diagonal() - logits.diagonal()).mean()
    torch.testing.assert_close(found, want)


def test_validation_rows_do_not_count_toward_the_prior_that_scores_them(monkeypatch):
    priors, score = [], Validation.score

    def spy(self, model, doc):
        priors.append((model.prior.clone(), self.counts))
        return score(self, model, doc)

    monkeypatch.setattr(Validation, "score", spy)
    train(SKEWED, None, QUICK, epochs=1, loss={"prior": 1.0})
    ((prior, counts),) = priors
    assert counts.sum() < len(SKEWED)
    torch.testing.assert_close(prior, (counts / counts.float().mean() + 0.5).log())


def test_training_leaves_torchs_matmul_precision_as_it_was(run):
    assert run.config.precision == "tf32"
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"doc.id": False}, "nothing to read"),
        ({"query.tower": "id", "query.id": False}, "nothing to read"),
        ({"device": "meta"}, "cannot use the device"),
        ({"loss.scale": 1e300}, "loss.scale"),
        ({"loss.name": "cosine", "loss.prior": 0.1}, "no popularity prior"),
    ],
)
def test_settings_that_cannot_train_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(TRAIN, None, QUICK | settings)


def test_recommend_leaves_out_seen_docs_and_stops_at_the_catalogue(run):
    top = run.recommend(10**9)
    assert len(top) == 80 * 72
    assert top.merge(TRAIN, left_on=["query_id", "doc_id"], right_on=["user", "item"]).empty
    assert len(run.recommend(100, queries=["u0"], keep_seen=True)) == 80


def test_a_new_history_is_served_like_a_known_one(run):
    new = run.recommend(5, history=[*TRAIN.item[TRAIN.user == "u5"], "unknown"])
    known = run.recommend(5, queries=["u5"])
    pd.testing.assert_frame_equal(new.drop(columns="query_id"), known.drop(columns="query_id"))


def test_evaluate_counts_what_cannot_be_recommended_as_a_miss(run):
    best = run.recommend(1, queries=["u0"])["doc_id"][0]
    rows = [("u0", best), ("u0", "unknown"), ("u0", TRAIN.item[0]), ("stranger", best)]
    found = run.evaluate(pd.DataFrame(rows, columns=["user", "item"]), 3)
    assert (found["model"]["recall"], found["queries"], found["unknown_queries"]) == (1 / 3, 1, 1)


def test_the_index_reports_its_recall(run):
    pytest.importorskip("faiss")
    index, reported = run.index(5)
    exact, found = run.recommend(5), run.recommend(5, index=index)
    shared = len(exact.merge(found, on=["query_id", "doc_id"])) / len(exact)
    assert len(found) == len(exact)
    assert reported == pytest.approx(shared, abs=0.03)
    assert found.merge(TRAIN, left_on=["query_id", "doc_id"], right_on=["user", "item"]).empty


@pytest.mark.parametrize("tower", ["history", "transformer"])
def test_the_gradient_cache_takes_the_same_steps(tower):
    settings = QUICK | {"query": {"tower": tower, "dropout": 0, "history": 8}, "epochs": 1}
    plain, cached = (train(TRAIN, None, settings, chunk_size=size) for size in (None, 24))
    torch.testing.assert_close(cached.vectors("query"), plain.vectors("query"), atol=1e-3, rtol=0)
