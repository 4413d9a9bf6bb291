"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "fpsloss"
# A part may import itself and the parts of earlier layers.
LAYERS = [
    {"_cpu", "_cuda", "__version__"},
    {"backends"},
    {"library"},
    {"ops"},
    {"losses", "replay"},
    {"grad_cache", "doc_queue"},
    {"__init__"},
    {"compat"},
    {"twotower", "bench"},
    {"diagnostics"},
    {"cli"},
    {"__main__"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "fpsloss":
                    yield part if part in DEPTH else "__init__"


@pytest.mark.parametrize("part", sorted(DEPTH.keys() - LAYERS[0]))
def test_a_part_imports_only_from_below(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        above = {other for other in imported_parts(path) if DEPTH[other] >= DEPTH[part]}
        assert above <= {part}, path


def test_every_part_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == DEPTH.keys() - LAYERS[0]
