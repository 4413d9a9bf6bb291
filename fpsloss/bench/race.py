"""Several contenders on one case: checked against fp64 first, then timed in turns."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fpsloss.bench import meters
from fpsloss.bench.cases import Case
from fpsloss.bench.peers import Builder, Loss, eager, ours

LAP_SECONDS = 0.01  # a short step repeats for this long in each turn
DENSE_REFERENCE_LOGITS = 1 << 24  # past this, the reference is the tiled torch backend, in fp64
REFERENCE_FLOPS = 2e13  # past this, there is no reference
# Rounded bf16 logits leave eager PyTorch errors of 0.1 and more, so this only catches another loss.
AGREEMENT = 0.25

Step = Callable[[], tuple[Tensor, ...]]


@dataclass
class Result:
    contender: str
    times: list[float] = field(default_factory=list)  # seconds a step, one for each turn
    peak_bytes: int | None = None  # beyond the inputs, gradients included
    error: float | None = None  # the worst `meters.error` of the loss and both gradients
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


class Race:
    def __init__(self, case: Case, device: torch.device, builders: dict[str, Builder]) -> None:
        self.case, self.device = case, device
        self.query, self.doc, self.options = case.inputs(device)
        self.results = {name: Result(name) for name in builders}
        self._laps: dict[str, tuple[Step, int]] = {}
        reference = self._reference()
        for name, build in builders.items():
            try:
                self._enter(name, build, reference)
            except Exception as failure:  # a peer may fail in any way, and the rest go on
                reason = str(failure).strip().partition("\n")[0][:120]
                self.results[name].failure = f"{type(failure).__name__}: {reason}"

    @property
    def runners(self) -> list[str]:
        return list(self._laps)

    def lap(self, names: Iterable[str]) -> None:
        for name in names:
            step, repeats = self._laps[name]
            self.results[name].times.append(meters.seconds(step, self.device, repeats))

    def run(self, rounds: int) -> dict[str, Result]:
        for _ in range(rounds):
            self.lap(self.runners)
        return self.results

    def _enter(self, name: str, build: Builder, reference: tuple[Tensor, ...] | None) -> None:
        loss = build(self.case, self.options)
        if self.case.autocast:
            loss = torch.autocast(self.device.type, torch.bfloat16)(loss)
        step = _step(loss, self.query, self.doc)
        outputs, result = step(), self.results[name]
        if reference is not None:
            pairs = list(zip(outputs, reference, strict=True))
            result.error = max(meters.error(*pair) for pair in pairs)
            if not all((a - b).norm() <= AGREEMENT * b.norm() for a, b in pairs):
                raise ArithmeticError(f"disagrees with fp64, by up to {result.error:.2g}")
        del outputs
        result.peak_bytes = meters.peak_bytes(step, self.device)
        self._laps[name] = step, max(round(LAP_SECONDS / meters.seconds(step, self.device)), 1)

    def _reference(self) -> tuple[Tensor, ...] | None:
        case = self.case
        if case.flops > REFERENCE_FLOPS or self.device.type == "mps":  # which has no fp64
            return None

        build = eager if case.m * case.docs <= DENSE_REFERENCE_LOGITS else ours("torch")
        loss = build(case, self.options)
        return _step(
            loss, *(x.detach().double().requires_grad_() for x in (self.query, self.doc))
        )()


def _step(loss: Loss, query: Tensor, doc: Tensor) -> Step:
    def step() -> tuple[Tensor, ...]:
        value = loss(query, doc)
        gradients = torch.autograd.grad(value.mean() if value.ndim else value, (query, doc))
        return value.detach(), *gradients

    return step
