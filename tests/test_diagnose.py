"""The bias report, its files and its page, and the experiments."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from logs import QUICK, groups
from scipy import stats
from typer.testing import CliRunner

from fpsloss.cli import app
from fpsloss.diagnostics import bias_report, experiments
from fpsloss.diagnostics.setups import TOY
from fpsloss.diagnostics.vectors import Layout, read_rows
from fpsloss.twotower import InputError, train
from fpsloss.twotower.config import DataConfig


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fpsloss(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def diagnose(line):
    result = fpsloss(f"diagnose {line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def grown(n=300):
    """Docs that obey norm^4 = 2 + 3 * count."""
    counts = (1000 / torch.arange(1, n + 1)).floor()[torch.randperm(n)]
    return F.normalize(torch.randn(n, 8)) * (2 + 3 * counts[:, None]) ** 0.25, counts


def test_statistics_agree_with_scipy():
    doc, counts = grown()
    doc = doc * (0.5 + torch.rand(len(doc), 1))
    report, norms = bias_report(doc.numpy(), counts.tolist()), doc.norm(dim=1).double()
    assert report.pearson == pytest.approx(stats.pearsonr(norms, counts.double())[0])
    assert report.spearman == pytest.approx(stats.spearmanr(norms, counts)[0])
    line = stats.linregress(counts.double(), norms**4)
    fit = report.fit.intercept, report.fit.slope, report.fit.r2
    assert fit == pytest.approx((line.intercept, line.slope, line.rvalue**2))
    assert sum(bucket.docs for bucket in report.buckets) == len(doc)
    for bucket in report.buckets:
        inside = norms[(counts >= bucket.low) & (counts <= bucket.high)]
        assert (bucket.docs, bucket.median) == (len(inside), pytest.approx(np.median(inside)))


def test_a_planted_law_is_found_and_a_shuffled_one_is_not():
    doc, counts = grown()
    report = bias_report(doc, counts, similarity="cosine")
    assert (report.fit.intercept, report.fit.slope, report.fit.r2) == pytest.approx((2, 3, 1), 1e-4)
    assert report.serving.dot.head_share > report.serving.cosine.head_share + 0.2
    assert "rise with" in report.verdict
    assert "Serve by cosine" in str(report)
    assert "not clearly" in bias_report(doc, counts[torch.randperm(300)]).verdict
    assert "too few docs" in bias_report([[1.0], [3], [2]], [1, 2, 3]).verdict
    assert "fall with" in bias_report(doc / doc.square().sum(1, True), counts).verdict


@pytest.mark.parametrize(("wanted", "advice"), [(0, "Dot products find more"), (1, "Serve by cos")])
def test_serving_worked_by_hand(wanted, advice):
    # Doc 0 is long and popular: first by dot product for all, and by cosine for none.
    doc, query = [[5.0, 5], [1, 0], [0, 1], [1, -0.1]], [[1.0, 0], [0, 1], [1, 0]]
    report = bias_report(
        doc, [7, 1, 1, 1], query=query, seen=[[], [], [1]], wanted=[[wanted], [9], [9]], k=1
    )
    dot, cosine = report.serving.dot, report.serving.cosine
    assert report.places.tolist() == [[3, 0, 0, 0], [0, 1, 1, 1]]
    assert (dot.head_share, dot.coverage, cosine.head_share, cosine.coverage) == (1, 0.25, 0, 0.75)
    assert (dot.recall, cosine.recall) == pytest.approx(((1 - wanted) / 3, wanted / 3))
    assert (report.serving.overlap, report.serving.head_interactions) == (0, 0.7)
    assert advice in str(report)


def test_a_seen_doc_needs_no_vector():
    Path("docs.csv").write_text("id,d0,d1\na,2,0\nb,1,1\nc,0,1\n")
    Path("queries.csv").write_text("id,d0,d1\nu,1,0\n")
    Path("train.csv").write_text("user,item\nu,a\nu,gone\n")
    Path("test.csv").write_text("user,item\nu,b\nu,new\nstranger,b\n")
    found = diagnose("docs.csv --queries queries.csv --train train.csv --test test.csv -k 1")
    assert (found["serving"]["queries"], found["serving"]["dot"]["recall"]) == (1, 0.5)


def test_a_doc_is_not_its_own_neighbour():
    assert bias_report([[9.0, 0], [1, 1]], [5, 1]).places.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_in_unit_vectors_is_not_correlated_with_anything(dtype):
    doc, counts = grown()
    report = bias_report(F.normalize(doc).to(dtype), counts)
    assert (report.pearson, report.spearman, report.fit) == (None, None, None)
    assert "before normalization" in str(report)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": [1, 2]}, "a count for each"),
        ({"counts": [1, -2, 1]}, "0 or more"),
        ({"doc": [[1, 0], [np.nan, 1], [1, 1]]}, r"doc\[1\] is not finite"),
        ({"doc": [1, 2, 3]}, r"\[N, D\]"),
        ({"query": [[1.0]]}, "1 dimensions, and docs 3"),
        ({"wanted": [[0]]}, "wanted needs query"),
        ({"k": 0}, "at least 1"),
    ],
)
def test_the_report_names_a_mistake(change, message):
    with pytest.raises(InputError, match=message):
        bias_report(**{"doc": torch.eye(3), "counts": [1, 2, 3]} | change)


CLEAN = "id,count,d0,d1\n007,3,1.5,-2\nb,1200,0.25,4\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN + "Total,1203,,\n"),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", "Item vectors,,,\n" + CLEAN + ",,,\n"),
        ("a.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("a.csv", ",0,1,count\n007,1.5,-2,3\nb,0.25,4,1200\n"),
        ("a.csv", "Item ID,Emb 10,price,emb_9,Count\n007,-2,9.5,1.5,3\nb,4,1,0.25,1200\n"),
        ("a.csv", 'id,count,vector\n007,3,"[1.5, -2]"\nb,1200,"[2.5e-1, 4]"\n'),
        ("a.csv", 'id,count,embedding\n007,3,"[ 1.5\n -2. ]"\nb,1200,[0.25 4.  ]\n'),
        (
            "a.jsonl",
            '{"id": "007", "n": 3, "vector": [1.5, -2]}\n'
            '{"id": "b", "n": 1200, "vector": [0.25, 4]}\n',
        ),
    ],
)
def test_files_as_people_save_them(name, text):
    Path(name).write_bytes(text.encode())
    rows = read_rows(Path(name), Layout())
    assert rows.ids.tolist() == ["007", "b"]
    assert rows.counts.tolist() == [3, 1200]
    assert rows.vectors.tolist() == [[1.5, -2], [0.25, 4]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "str"])
@pytest.mark.parametrize("wide", [False, True])
def test_parquet_of_any_type(dtype, wide):
    values = np.array([[1, -2], [3, 4]]).astype(dtype)
    frame = pd.DataFrame(values).add_prefix("d") if wide else pd.DataFrame({"vector": list(values)})
    frame.set_axis(["a", "b"]).to_parquet("a.parquet", row_group_size=1)
    rows = read_rows(Path("a.parquet"), Layout())
    assert (rows.ids.tolist(), rows.vectors.tolist()) == (["a", "b"], [[1, -2], [3, 4]])


def test_a_gap_inside_a_vector_is_not_closed_up():
    pd.DataFrame({"vector": [[1.0, None, 2], [None, 3.0, 4]]}).to_parquet("a.parquet")
    with pytest.raises(InputError, match="row 1 of column 'vector' is empty"):
        read_rows(Path("a.parquet"), Layout())


@pytest.mark.parametrize(("text", "ids"), [("7,1.5,2\n9,3,4\n", "79"), ("1.5,2\n3,4\n", "01")])
def test_a_file_without_a_header(text, ids):
    Path("a.csv").write_text(text)
    rows = read_rows(Path("a.csv"), Layout(dialect=DataConfig(header=False)))
    assert (rows.ids.tolist(), rows.vectors.tolist()) == (list(ids), [[1.5, 2], [3, 4]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("b,", "007,"), "row 2 of column 'id' repeats"),
        (CLEAN.replace(",4", ","), "row 2 of column 'd1' is empty"),
        (CLEAN.replace("1200", "1.5"), "not a whole number"),
        (CLEAN.replace("1200", "1.000"), "--decimal"),
        (CLEAN.replace("1200", '"1,200"'), "--decimal"),
        (CLEAN.replace("count", "price"), "no count column"),
        (CLEAN.replace("id", "thing"), "--id-col"),
        (CLEAN.partition("\n")[2], "--no-header"),
        (CLEAN.partition("\n")[0], "has no rows"),
        ("id,n,vector\na,1,[1 2]\nb,2,[1 2 3]\n", "row 2 of column 'vector' does not have 2"),
        ('id,n,vector\na,1,"1,5 2,5"\nb,2,"1,5 2,5"\n', "not lists of numbers"),
    ],
)
def test_a_bad_file_gets_its_cause_and_no_page(text, message):
    Path("a.csv").write_text(text)
    result = fpsloss("diagnose a.csv")
    assert result.exit_code == 1
    assert message in result.output
    assert list(Path().glob("*.html")) == []


def test_counts_are_matched_by_id_or_by_row():
    doc, counts = grown(40)
    np.save("doc.npy", doc.numpy())
    np.save("counts.npy", counts.numpy())
    pd.DataFrame({"id": range(40), "count": counts.int()})[::-1].to_csv("counts.csv", index=False)
    for name in "counts.npy", "counts.csv":
        assert diagnose(f"doc.npy --counts {name}")["fit"]["r2"] == pytest.approx(1)
    np.save("counts.npy", counts.numpy()[1:])
    assert "each of the 40" in fpsloss("diagnose doc.npy --counts counts.npy").output
    np.save("doc.npy", np.zeros((0, 8)))
    assert "got float64 [0, 8]" in fpsloss("diagnose doc.npy --counts counts.csv").output
    np.save("doc.npy", np.array([{}], dtype=object))
    assert "cannot read doc.npy" in fpsloss("diagnose doc.npy --counts counts.csv").output


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_keeps_text_as_text():
    ids, titles = ["<script>x</script>", "{{ 7 * 7 }}"], ['"><img src=x>', r"Ёж & $\frac$"]
    frame = pd.DataFrame({"id": ids, "title": titles, "n": [1, 5], "vector": [[1, 0], [1, 2]]})
    frame.to_parquet("<video>.parquet")
    assert fpsloss("diagnose <video>.parquet").exit_code == 0
    page = Page("<video>-diagnosis.html")
    assert {*ids, *titles} <= set(page.texts)
    assert not page.tags & {"script", "video", "link"}
    assert [link[:15] for link in page.links if link != "#advice"] == ["data:image/png;"] * 3
    assert "must end in .html" in fpsloss("diagnose <video>.parquet --out <video>.parquet").output


@pytest.mark.parametrize("prior", [0, 0.5])
@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_a_run_and_its_exported_files_agree_with_evaluate(similarity, prior):
    seen, test = groups()
    seen.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    run = train(
        "train.csv", "run", QUICK, epochs=1, loss={"similarity": similarity, "prior": prior}
    )
    found, scores = diagnose("run --test test.csv -k 3"), run.evaluate(test, 3)["model"]
    for name in "recall", "coverage":
        assert found["serving"][similarity][name] == pytest.approx(scores[name])
    assert found["pearson"] == pytest.approx(run.metrics["epochs"][-1]["norm_count_pearson"])
    assert found["verdict"] + " " in Page("run/diagnosis.html").texts

    if prior:  # raw vectors hold none
        return
    assert fpsloss("embed run --raw").exit_code == 0
    files = "run/doc-vectors.parquet --queries run/query-vectors.parquet --train train.csv"
    assert diagnose(f"{files} --test test.csv -k 3 --similarity {similarity}") == found
    assert "needs --test" in fpsloss("diagnose run").output


def test_the_experiments_reproduce_the_table():
    rng = np.random.default_rng(0)
    odds = 1 / np.arange(5, 605)
    items = rng.choice(600, 4000, p=odds / odds.sum())
    pd.DataFrame({"user": rng.integers(300, size=4000), "item": items}).to_csv("log.csv")
    assert "1 to 9 agree" in fpsloss("experiments --out out --data log.csv").output
    results = json.loads(Path("out/results.json").read_text())
    assert [one["number"] for one in results] == list(range(1, 14))
    assert len(list(Path("out").glob("experiment-*.png"))) == 13

    def column(side):
        shares = (one[f"{side}_orthogonal"] for one in results)
        return "".join("y" if x > 0.99 else "n" if x < 0.1 else "?" for x in shares)

    assert (column("query")[:9], column("doc")[:9]) == ("ynnnnyyyy", "ynyyyyyyy")
    failed = [one["query"]["failed_conditions"] for one in results]
    assert failed == [[], [4], [2, 3], [2, 3], [3], [], [], [], [], [1], [1], [1], [1]]
    assert results[7]["pearson"] > 0.5 > 0.1 > abs(results[8]["pearson"])


def test_a_cell_against_the_theory_is_reported(monkeypatch):
    monkeypatch.setattr(experiments, "TOY", [replace(TOY[1], expected=(True, False))])
    monkeypatch.setattr(experiments, "REAL", [])
    groups()[0].to_csv("log.csv", index=False)
    output = fpsloss("experiments --out out --data log.csv").output
    assert "Against the theory: 2 query_orthogonal." in output


def test_the_manual_s_examples_run():
    page, names = Path(__file__).parent.parent / "docs/diagnostics.md", {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(code, names)
    assert names["tracker"].summary()["doc"].orthogonal == 1
    assert names["conditions"].failed == [2, 3]
    assert "rise with" in names["report"].verdict
