"""Which part of the package may import which."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "typedopt"
MATHEMATICS = {"optimizers", "wrappers"}
# A part imports from its own layer and from earlier ones. "" is the package's own __init__.py.
LAYERS = [
    {"errors", "stubs"},
    {"graph"},
    {"ops"},
    {"backends"},
    {"core"},
    {"rules"},
    {"schedules", *MATHEMATICS},
    {"checkpoint"},
    {""},
    {"adapters"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}
HEAVY = {"cupy", "jax", "keras", "numba", "onnx", "tensorflow", "torch"}


def part_of(name):
    """The part that a dotted name is in. `typedopt.Adam` is in the __init__.py."""
    part = f"{name}.".split(".")[1]
    return part if part in PARTS else ""


def imported_names(path):
    """Yield the full name of all that a file imports, in functions and for type checkers too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


FILES = {
    path: path.relative_to(PACKAGE).parts[0].removesuffix(".py").replace("__init__", "")
    for path in sorted(PACKAGE.rglob("*.py"))
}
PARTS = set(FILES.values())


def imports_beyond(part, allowed):
    return [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in FILES
        if FILES[path] == part
        for name in imported_names(path)
        if name.partition(".")[0] == PACKAGE.name and part_of(name) not in allowed
    ]


@pytest.mark.parametrize("part", sorted(PARTS))
def test_imports_point_one_way(part):
    assert part in RANK, "give the new part its place in LAYERS"
    assert imports_beyond(part, {other for other in RANK if RANK[other] <= RANK[part]}) == []


@pytest.mark.parametrize("part", sorted(MATHEMATICS))
def test_built_in_rules_use_only_what_a_users_rule_can(part):
    assert imports_beyond(part, {"ops", "rules", *MATHEMATICS}) == []


def test_importing_loads_no_framework_and_no_compiler():
    command = [sys.executable, "-c", "import sys, typedopt; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "typedopt" in loaded
    assert loaded & HEAVY == set()
