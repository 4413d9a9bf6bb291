"""Wall time, peak memory and error of one piece of work, and the name of the hardware."""

import itertools
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """A call's wall time, launches included."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        work()
    return (now() - start) / repeats


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most that torch's allocator held for `work`, results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def error(actual: Tensor, reference: Tensor) -> float:
    """The worst entry's error, relative to that entry or, if larger, to a typical one."""
    actual, reference = actual.detach().double(), reference.detach().double()
    size = torch.maximum(reference.abs(), reference.square().mean().sqrt())
    return float(torch.where(actual == reference, 0, (actual - reference).abs() / size).max())


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", text, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    # A virtual machine often hides the model, and the family still tells the generation.
    family = f" family {fields['cpu family']}" if "cpu family" in fields else ""
    return f"{name}{family}, {torch.get_num_threads()} threads"
