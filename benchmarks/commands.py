"""Wall time of importing the library and of each command, on a small log, in fresh processes.

python -m benchmarks.commands
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.trainer.speed import synthetic
from fpsloss.bench import meters

ROWS, ROUNDS = 20_000, 3
CODE = "import torch", "import fpsloss"
COMMANDS = (
    "--help",
    "info",
    "train log.csv --out run --epochs 2 --overwrite",
    "evaluate run log.csv --keep-seen",
    "recommend run --out top.csv",
    "recommend run --out top.csv --ann",
    "embed run",
    "diagnose run",
)


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    lines = {code: ["-c", code] for code in CODE}
    lines |= {f"fpsloss {line}": ["-m", "fpsloss", *line.split()] for line in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        synthetic(ROWS).to_csv(Path(folder, "log.csv"), index=False)
        laps = [[seconds(line, folder) for line in lines.values()] for _ in range(ROUNDS)]
    print(f"{meters.hardware(torch.device('cpu'))}\n\n| Command | Seconds |\n| --- | --- |")
    for name, times in zip(lines, zip(*laps, strict=True), strict=True):
        print(f"| `{name}` | {statistics.median(times):.1f} |")


if __name__ == "__main__":
    main()
