"""`fpsloss info`."""

import torch

import fpsloss
from fpsloss import backends
from fpsloss.bench.meters import hardware
from fpsloss.cli.output import console, table


def info() -> None:
    """Show which backends were built, and which one `auto` picks on each device."""
    console.print(f"fpsloss {fpsloss.__version__}, torch {torch.__version__}\n")
    loaded = {name: backends.load(name) for name in backends.NAMES}
    table(
        ("backend", "built", ""),
        (
            (name, "no", found) if isinstance(found, str) else (name, "yes", found.describe())
            for name, found in loaded.items()
        ),
    )
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    for device in devices:
        choice = backends.auto(device)
        console.print(
            f"\nOn {device} ({hardware(device)}), auto picks {choice.name}: {choice.reason}."
        )
