"""Each package imports only from itself and from the layers before it."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "lensjax"
LAYERS = (
    *("utils", "outputs", "polarity", "optimizers", "examples", "network"),
    *("engine", "training", "metrics", "formats", "plot"),
)
MODULE_PATHS = sorted(
    path.relative_to(PACKAGE_DIRECTORY)
    for path in PACKAGE_DIRECTORY.rglob("*.py")
    if path not in (PACKAGE_DIRECTORY / "__init__.py", PACKAGE_DIRECTORY / "__main__.py")
)


def find_imports(path):
    """Yield the absolute name of every import, including lazy and function-level imports."""
    package = ".".join(["lensjax", *path.parent.parts])
    for node in ast.walk(ast.parse((PACKAGE_DIRECTORY / path).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", MODULE_PATHS, ids=Path.as_posix)
def test_module_imports_only_from_earlier_layers(path):
    layer = path.parts[0].removesuffix(".py")
    assert layer in LAYERS
    allowed_prefixes = tuple(f"lensjax.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    # The top-level package is forbidden too, because it imports every layer.
    forbidden_imports = [
        name
        for name in find_imports(path)
        if name.partition(".")[0] == "lensjax" and not f"{name}.".startswith(allowed_prefixes)
    ]
    assert forbidden_imports == []
