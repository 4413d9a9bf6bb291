"""`fpsloss demo`."""

from typing import Annotated

import torch
import typer

from fpsloss import backends
from fpsloss.bench import peers
from fpsloss.bench.cases import Case
from fpsloss.bench.race import Race
from fpsloss.cli import movielens
from fpsloss.cli.guard import guarded
from fpsloss.cli.output import console, scores
from fpsloss.cli.train import progress_bar

HELD_OUT = 0.2
SHOWN_USERS, SHOWN_TITLES = ("1", "2", "3"), 3
TIMED_BATCH = 2048


def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the ratings.")] = 8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
) -> None:
    """Train a two-tower recommender on MovieLens through the fused loss."""
    with guarded("demo"):
        from fpsloss.twotower import train

        ratings = movielens.ratings().sort_values("timestamp", kind="stable")
    ratings["userId"], ratings["movieId"] = ratings["userId"].map(str), ratings["movieId"].map(str)
    users = ratings.groupby("userId")
    newest = users.cumcount(ascending=False) + 1 <= HELD_OUT * users["userId"].transform("size")
    seen, test = ratings[~newest], ratings[newest]
    console.print(
        f"{movielens.CREDIT}: {len(ratings):,} ratings of "
        f"{ratings['movieId'].nunique():,} movies by {len(users)} users.\n"
        f"Each rating counts as interest; each user's newest {HELD_OUT:.0%} are held out.\n"
    )

    cpu = torch.device("cpu")
    console.print(f"Training on the {backends.auto(cpu).name} backend")
    settings = {"validation.share": 0, "device": "cpu"}
    with guarded("demo"), progress_bar() as show:
        run = train(seen, None, settings, test=test, on_progress=show, epochs=epochs, seed=seed)
    scores("\nHeld out", run.metrics["test"])

    titles = ratings.drop_duplicates("movieId").set_index("movieId")["title"].fillna("(no title)")
    for user in SHOWN_USERS:
        console.print(f"\nUser {user}")
        latest = seen["movieId"][seen["userId"] == user][-SHOWN_TITLES:]
        best = run.recommend(SHOWN_TITLES, queries=[user])["doc_id"]
        for heading, movies in ("rated", latest), ("try", best):
            console.print(f"  {heading:5}  {'; '.join(titles[movies])}")

    case = Case(TIMED_BATCH, run.config.dim, masks=True)
    results = Race(case, cpu, {"fpsloss": peers.ours(), "eager": peers.eager}).run(rounds=7)
    ours, eager = (result.seconds * 1e3 for result in results.values())
    console.print(
        f"\nThe loss, forward and backward ({case.label}):\n"
        f"  fpsloss {ours:.1f} ms, eager PyTorch {eager:.1f} ms: {eager / ours:.1f}x as fast"
    )
