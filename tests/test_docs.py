"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/loss.md"])
def test_examples_leave_finite_gradients(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, names)
    for tower in "query", "doc":
        assert torch.isfinite(names[tower].grad).all()
