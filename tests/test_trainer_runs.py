"""A run is never lost: stopping, resuming, overwriting, diverging and fine-tuning."""

import json
import math
import os
import signal
import subprocess
import sys

import pytest
import torch

pytest.importorskip("duckdb")

import pandas as pd
from logs import QUICK, groups, same_weights
from typer.testing import CliRunner

from fpsloss.cli import app
from fpsloss.twotower import InputError, Run, curves, train
from fpsloss.twotower.objective import Objective

TRAIN, TEST = groups()


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr(curves, "plot", lambda *_: None)


@pytest.fixture
def finished(tmp_path):
    train(TRAIN, tmp_path / "run", QUICK)
    return tmp_path / "run"


def fpsloss(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def untimed(run):
    return [{k: v for k, v in epoch.items() if k != "seconds"} for epoch in run.metrics["epochs"]]


def test_a_run_killed_before_any_write_resumes_to_the_same_result(tmp_path, monkeypatch):
    # Dropout, Adam, a learned scale, a best epoch to go back to, and checkpoints within epochs.
    monkeypatch.setattr("fpsloss.twotower.schedule.CHECK_STEPS", 2)
    settings = QUICK | {"query": {"tower": "transformer", "history": 8, "layers": 1}, "epochs": 3}
    settings |= {"loss.learnable_scale": True, "checkpoint_minutes": 0, "batch_size": 160}
    merits = {}
    monkeypatch.setattr(
        "fpsloss.twotower.schedule._merit", lambda e: merits.setdefault(e["epoch"], e["epoch"] == 2)
    )
    whole, replace = train(TRAIN, None, settings), os.replace
    assert whole.metrics["best_epoch"] == 2

    for kills in range(100):
        left = iter(range(kills))

        def dying(source, target, left=left):
            if next(left, None) is None:
                raise Killed
            replace(source, target)

        folder = tmp_path / str(kills)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", dying)
            try:
                train(TRAIN, folder, settings)
                break
            except Killed:
                pass
        if kills < 5 or kills % 2:  # the others differ only in metrics.json
            resumed = train(TRAIN, folder, settings if kills == 0 else None, resume=True)
            assert same_weights(resumed, whole), kills
            assert untimed(resumed) == untimed(whole)
    assert 20 < kills < 99


# The command, killed with its second checkpoint written but not yet in place.
DYING = """
import os, signal, torch
from fpsloss.cli import app
torch.set_num_threads({threads})
replace = os.replace
def dying(source, target):
    if target.name == "checkpoint.safetensors" and target.exists():
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = dying
app()
"""


def test_a_sigkill_leaves_a_run_that_resumes_to_the_bit_and_keeps_nothing_stale(tmp_path):
    TRAIN.to_csv(tmp_path / "log.csv", index=False)
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    line = f"train {tmp_path}/log.csv --epochs 3 --batch-size 128 --device cpu --out"
    command = [sys.executable, "-c", DYING.format(threads=torch.get_num_threads())]
    child = subprocess.run([*command, *line.split(), killed], capture_output=True, timeout=600)
    assert child.returncode == -signal.SIGKILL, child.stderr
    assert "unfinished" in fpsloss(f"embed {killed}").stderr
    resumed = fpsloss(f"{line} {killed} --resume").stderr
    assert ("epoch  1" in resumed, "epoch  2" in resumed) == (False, True)
    fpsloss(f"{line} {whole}")
    assert sorted(os.listdir(killed)) == sorted(os.listdir(whole))
    assert len({(x / "model.safetensors").read_bytes() for x in (killed, whole)}) == 1


def test_a_folder_takes_one_trainer_at_a_time(tmp_path):
    def intrude(at):
        with pytest.raises(InputError, match="another process is training"):
            train(TRAIN, tmp_path, QUICK, resume=True)

    train(TRAIN, tmp_path, QUICK, epochs=1, on_progress=intrude)


def test_overwriting_removes_our_outputs_of_the_old_run_and_names_the_rest(finished, monkeypatch):
    monkeypatch.setattr("fpsloss.diagnostics.plots.png", lambda _: b"")
    before = set(os.listdir(finished))
    for line in (
        "embed @",
        "diagnose @",
        "diagnose @/doc-vectors.parquet --train @/../log.csv",
        "recommend @ --out @/top.csv",
    ):
        TRAIN.to_csv(finished / "../log.csv", index=False)
        assert fpsloss(line.replace("@", str(finished))).exit_code == 0
    said = fpsloss(f"train {finished}/../log.csv --out {finished} --epochs 1 --overwrite").stderr
    assert set(os.listdir(finished)) == before | {"top.csv"}
    assert "not updated for the new run: top.csv\n" in said


def test_an_edited_config_does_not_change_how_a_run_scores(finished):
    before, config = Run.load(finished).vectors("doc"), finished / "config.json"
    config.write_text(config.read_text().replace('"cosine"', '"dot"'))
    assert torch.equal(Run.load(finished).vectors("doc"), before)


def test_resuming_a_finished_run_clears_what_a_late_kill_left(finished):
    before = sorted(os.listdir(finished))
    (finished / ".partial-model.safetensors").mkdir()
    (finished / "checkpoint.safetensors").touch()
    train(TRAIN, finished, resume=True)
    assert sorted(os.listdir(finished)) == before


def test_evaluate_reads_a_file_as_the_training_log_was_read(tmp_path):
    for name, rows in ("train", TRAIN), ("test", TEST):
        (tmp_path / name).write_text("\n".join(rows.user + "::" + rows.item))
    run = train(tmp_path / "train", tmp_path / "run", QUICK, data={"sep": "::", "header": False})
    found = fpsloss(f"evaluate {tmp_path}/run {tmp_path}/test --json").stdout
    assert json.loads(found) == run.evaluate(TEST)


def test_a_test_file_of_strangers_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="knows none of the held-out queries"):
        train(TRAIN, tmp_path / "a/run", QUICK, test=groups(prefix="a-")[1])
    assert os.listdir(tmp_path) == []


def test_a_query_with_no_positive_row_is_pointed_out(caplog):
    rows = TRAIN.assign(liked=TRAIN.user != "u7")
    run = train(rows, None, QUICK, epochs=1, data={"relevance_col": "liked"})
    assert run.recommend(1)["query_id"].nunique() == 80
    assert "no positive row guides the docs of 1 query, such as 'u7'" in caplog.text


def test_running_out_of_memory_is_one_line(tmp_path):
    TRAIN.to_csv(tmp_path / "log.csv", index=False)
    line = f"train {tmp_path}/log.csv --out {tmp_path}/run --set dim={2**52}"
    assert "out of memory" in fpsloss(line).stderr


def test_a_run_is_not_overwritten_unasked_nor_for_bad_data(finished):
    before = Run.load(finished)
    (finished / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already holds a run"):
        train(TRAIN, finished, QUICK)
    with pytest.raises(InputError, match="no query column"):
        train(TRAIN[["item"]], finished, QUICK, overwrite=True)
    with pytest.raises(InputError, match="no query with two positive rows"):
        train(TRAIN[::8], finished, QUICK, overwrite=True, query={"tower": "transformer"})
    assert same_weights(train(TRAIN, finished, resume=True), before)
    assert not same_weights(train(TRAIN, finished, QUICK, overwrite=True, seed=1), before)
    assert (finished / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("names", [["config.json"], ["config.json", "run.json"]])
def test_another_programs_folder_is_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(InputError, match="is not a run"):
        train(TRAIN, tmp_path, QUICK, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == names


def test_resume_refuses_other_settings_and_other_data(finished):
    with pytest.raises(InputError, match="started with dim = 16"):
        train(TRAIN, finished, resume=True, dim=8)
    with pytest.raises(InputError, match="other data"):
        train(TRAIN[1:], finished, resume=True)


def test_a_later_format_or_a_damaged_file_is_named(finished):
    (finished / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"cannot read .*model\.safetensors"):
        Run.load(finished)
    (finished / "run.json").write_text(json.dumps({"format": 99, "fpsloss": "9.0"}))
    with pytest.raises(InputError, match="format 99"):
        Run.load(finished)


@pytest.mark.parametrize(("step", "message"), [(7, "loss became nan"), (10, "no longer finite")])
def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path, monkeypatch, step, message):
    forward, steps = Objective.forward, iter(range(1, 99))

    def failing(self, query, doc, *others):
        if next(steps) == step:  # five steps an epoch; this loss is finite, its gradient is not
            doc.register_hook(lambda grad: grad * math.nan)
        return forward(self, query, doc, *others)

    monkeypatch.setattr(Objective, "forward", failing)
    with pytest.raises(FloatingPointError, match=f"{message}.*checkpoint is kept"):
        train(TRAIN, tmp_path, QUICK)
    run = Run.load(tmp_path)
    assert len(run.metrics["epochs"]) == 1
    assert run.vectors("doc").isfinite().all()


@pytest.mark.parametrize("freeze", [None, "doc"])
def test_fine_tuning_keeps_the_old_ids_and_learns_the_new(finished, tmp_path, freeze):
    base, (new, new_test) = Run.load(finished), groups(prefix="a-")
    settings = {"loss.name": "pair_ce", "epochs": 12, "batch_size": 128, "validation.share": 0}
    train(
        pd.concat([new, TRAIN[:8]]), tmp_path / "tuned", settings, init_from=finished, freeze=freeze
    )
    tuned = Run.load(tmp_path / "tuned")
    assert len(tuned.data) == 2 * len(TRAIN)
    assert tuned.evaluate(new_test, 2)["model"]["recall"] > 0.8
    assert tuned.evaluate(TEST, 2)["model"]["recall"] > 0.7
    assert tuned.embed().loc[base.ids("doc")].equals(base.embed()) == (freeze == "doc")


def test_fine_tuning_refuses_another_width_and_its_own_folder(finished):
    with pytest.raises(InputError, match="keep its dim"):
        train(TRAIN, init_from=finished, dim=8)
    with pytest.raises(InputError, match="must differ"):
        train(TRAIN, finished, init_from=finished, overwrite=True)


def test_fine_tuning_another_kind_of_tower_takes_its_own_defaults(tmp_path, caplog):
    train(TRAIN, tmp_path, QUICK, epochs=1, query={"id": False})
    tuned = train(TRAIN, None, QUICK, epochs=1, init_from=tmp_path, query={"tower": "id"})
    assert tuned.config.query.id
    assert "validation rows, which flatters the score" in caplog.text


def test_fine_tuning_refuses_other_columns_for_the_same_weights(tmp_path):
    items = pd.DataFrame({"item": TRAIN.item.unique(), "a": "x", "b": "y"})
    settings = QUICK | {"epochs": 1, "doc": {"tower": "features", "categorical": ["a", "b"]}}
    train(TRAIN, tmp_path, settings, doc_table=items)
    with pytest.raises(InputError, match=r'for doc.categorical = \["a", "b"\]'):
        train(TRAIN, init_from=tmp_path, doc={"categorical": ["b", "a"]})
    with pytest.raises(InputError, match="both as numeric and as text"):
        train(TRAIN, None, settings, doc_table=items, doc={"numeric": ["a"]})


def test_a_texts_docs_do_not_depend_on_the_texts_asked_with_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "card", "pin", "cash"]
    transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=8, **sizes)
    transformers.BertModel(shape).save_pretrained(tmp_path)
    pairs = pd.DataFrame({"question": ["card", "pin"], "answer": ["a", "b"]})
    tower = {"tower": "text", "encoder": str(tmp_path), "id": True}
    run = train(pairs, None, QUICK, epochs=1, query=tower)
    texts = ["cash " * 20, "pin", "card"]  # the first is new, and longer than the encoder takes
    alone = pd.concat([run.recommend(queries=[text]) for text in texts], ignore_index=True)
    pd.testing.assert_frame_equal(run.recommend(queries=texts), alone, atol=1e-5)


def test_training_leaves_the_callers_random_state():
    before = torch.get_rng_state()
    train(TRAIN, None, QUICK)
    assert torch.equal(torch.get_rng_state(), before)
