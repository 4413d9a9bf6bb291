"""The plot of a run's epochs."""

from pathlib import Path
from typing import Any

from fpsloss.twotower.storage import atomic


def plot(metrics: dict[str, Any], path: Path) -> None:
    # Imported here, as it would be a fifth of the start-up of the commands that draw nothing.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((12, 3.4), layout="constrained")
    loss, quality, norms = figure.subplots(1, 3, sharex=True)
    for phase, label in ("search", "without validation rows"), ("final", "final, on all rows"):
        if epochs := [e for e in metrics["epochs"] if e["phase"] == phase]:
            steps = [e["epoch"] for e in epochs]
            loss.plot(steps, [e["loss"] for e in epochs], ".-", label=label)
            norms.plot(steps, [e["norm_count_pearson"] for e in epochs], ".-")
    loss.legend()
    if scored := [e for e in metrics["epochs"] if "validation" in e]:
        for name, label in ("recall", "Recall"), ("ndcg", "NDCG"):
            values = [e["validation"][name] for e in scored]
            quality.plot([e["epoch"] for e in scored], values, ".-", label=label)
        baseline = metrics["validation"]["popularity"]["recall"]
        quality.axhline(baseline, color="gray", linestyle="--", label="Recall of popularity")
        quality.axvline(metrics["best_epoch"], color="gray", linestyle=":", label="best epoch")
        quality.legend()
    at = f"at {metrics['validation']['k']}" if scored else "(none)"
    titles = "Training loss", f"Validation {at}", "Pearson of doc norm and count"
    for axes, title in zip((loss, quality, norms), titles, strict=True):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
