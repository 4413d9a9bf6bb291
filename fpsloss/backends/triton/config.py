"""Launch configs. They come from tables, never from M, so a new batch size compiles nothing."""

import functools
from typing import NamedTuple

import torch

from fpsloss.backends.triton.formats import Format

ROW_ALIGN = 256  # operands are padded to this, which every tile divides, so loads need no mask
RESCALE_ROWS = 32


class Card(NamedTuple):
    arch: int  # compute capability, as 90 for 9.0
    processors: int

    @property
    def family(self) -> str:
        """Cards that share tensor-core instructions and an amount of shared memory."""
        families = {80: "a100", 90: "h100", 100: "b200", 103: "b200"}
        return families.get(self.arch, "rtx")  # the rest get what fits 99 KiB


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter runs an H100's configs
        return Card(90, 132)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


class Config(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    depth: int = 0  # of one step along D, in the panel's GEMM


def sweep_config(device: torch.device, fmt: Format, heavy: bool) -> Config:
    return Config(128, 64, 8, 2) if fmt.dtype != torch.float64 else Config(32, 32, 4, 1)


def panel_config(device: torch.device, fmt: Format, heavy: bool) -> Config:
    return Config(128, 128, 8, 3, 64)


def row_tile(fmt: Format) -> tuple[int, int]:
    """Rows a program, and entries of each at a time, for the kernels that are linear in M."""
    chunk = fmt.width if fmt.stream else min(fmt.width & -fmt.width, 256)
    return min(2048 // chunk, 32), chunk


def sweep_splits(device: torch.device, blocks: int, tiles: int) -> int:
    """Into how many spans to cut a sweep of `tiles`, so that `blocks` fill the chip."""
    return _best_splits(card(device).processors, blocks, tiles)


@functools.lru_cache(maxsize=1024)
def _best_splits(processors: int, blocks: int, tiles: int) -> int:
    def cost(splits: int) -> int:
        # Waves of programs, each as long as its span plus about two tiles to start and finish.
        return -(-blocks * splits // processors) * (-(-tiles // splits) + 2)

    # At most four waves are ever split, so the partial results stay within a fixed size.
    return min(range(1, max(min(tiles, 4 * processors // blocks), 1) + 1), key=cost)
