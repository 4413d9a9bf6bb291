"""The trainer on synthetic logs: against the eager loss, and at growing sizes.

python -m benchmarks.trainer.speed eager
python -m benchmarks.trainer.speed scale [ROWS ...]

Times are CPU seconds on one thread, so other load matters little.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from fpsloss import FPSLoss
from fpsloss.bench.dense import dense_loss
from fpsloss.twotower import train
from fpsloss.twotower.batches import Batches
from fpsloss.twotower.tables import RowRmsprop
from fpsloss.twotower.training import Trainer

TASTES = 50


def synthetic(rows: int) -> pd.DataFrame:
    """An item for every 10 rows, long-tailed, and a user for every 20, who keeps to one taste."""
    rng, items = np.random.default_rng(0), rows // 10
    users = rng.integers(rows // 20, size=rows)
    docs = (rng.random(rows) ** 3 * (items // TASTES)).astype(int) * TASTES + users % TASTES
    docs[rng.permutation(rows)[:items]] = np.arange(items)
    return pd.DataFrame({"user": users, "item": docs})


@contextmanager
def step_parts(eager: bool = False) -> Iterator[Counter[str]]:
    """Seconds spent in each part of the steps. The fused loss has its gradients after forward."""
    seconds: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.process_time()
            result = function(*args, **options)
            seconds[name] += time.process_time() - start
            seconds["steps"] += name == "step"
            return result

        return call

    def dense(self: FPSLoss, *embeddings: Any, **options: Any) -> Any:
        return dense_loss(*embeddings, scale=self.scale, normalize=self.normalize, **options)

    parts = {
        "step": (Trainer, "step", Trainer.step),
        "loader": (Batches, "batch", Batches.batch),
        "optimizer": (RowRmsprop, "step", RowRmsprop.step),
        "loss": (FPSLoss, "forward", dense if eager else FPSLoss.forward),
    }
    with ExitStack() as stack:
        for name, (owner, method, function) in parts.items():
            stack.enter_context(mock.patch.object(owner, method, timed(name, function)))
        yield seconds


def shares(seconds: Counter[str]) -> str:
    total = seconds["step"] + seconds["loader"]
    parts = {name: seconds[name] for name in ("loss", "optimizer", "loader")}
    parts["towers"] = total - sum(parts.values())
    listed = ", ".join(f"{name} {part / total:.0%}" for name, part in parts.items())
    return f"{total / seconds['steps'] * 1e3:.1f} ms a step: {listed}"


def against_eager() -> None:
    torch.set_num_threads(1)
    for batch_size in 256, 1024, 4096:
        frame, rates, split = synthetic(min(100 * batch_size, 50_000)), {False: [], True: []}, ""
        for eager in [False, True] * 3:
            with step_parts(eager) as seconds:
                train(frame, epochs=1, batch_size=batch_size, validation={"share": 0})
            rates[eager].append(len(frame) / (seconds["step"] + seconds["loader"]))
            split = split if eager else shares(seconds)
        ours, theirs = map(statistics.median, rates.values())
        print(
            f"batch {batch_size}: {ours:,.0f} examples/s, eager {theirs:,.0f}, "
            f"{ours / theirs:.1f}x; {split}"
        )


def _one_size(folder: Path) -> str:
    torch.set_num_threads(1)
    start = time.process_time()
    with step_parts() as seconds:
        train(
            folder / "log.csv",
            folder / "run",
            epochs=1,
            batch_size=4096,
            validation={"final_share": 0},
        )
    total, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{total:.0f} s in all, peak {peak / 2**20:.2f} GiB; {shares(seconds)}"


def scale(sizes: list[int]) -> None:
    """From a CSV file to a saved run, with one epoch and its validation, in a fresh process."""
    for rows in sizes:
        context = multiprocessing.get_context("forkserver")  # its child inherits no peak
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
            synthetic(rows).to_csv(Path(folder, "log.csv"), index=False)
            found = pool.submit(_one_size, Path(folder)).result()
            print(
                f"{rows:,} rows, {rows // 10:,} items: {found}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["eager", "scale"])
    parser.add_argument("rows", nargs="*", type=int, default=[1_000_000, 3_000_000, 10_000_000])
    options = parser.parse_args()
    against_eager() if options.what == "eager" else scale(options.rows)
