"""The `fpsloss` command."""

import typer

from fpsloss.cli.bench import bench
from fpsloss.cli.demo import demo
from fpsloss.cli.info import info

app = typer.Typer(
    help="Fused Full Product Softmax losses for two-tower models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in info, bench, demo:
    app.command()(command)
