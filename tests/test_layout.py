"""The package keeps the shape that docs/architecture.md gives it."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxlm").rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found - {module}


def test_imports_run_down_the_manuals_list_with_no_circle():
    graph = {module: imports_of(module) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()

    folders = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert set(folders) == {path.parent.name for path in ROOT.glob("jaxlm/*/__init__.py")}
    depths = {
        module: depth
        for depth, folder in enumerate(folders)
        for module in MODULES
        if f"{module}.".startswith(f"jaxlm.{folder}.")
    }
    depths["jaxlm.config"] = folders.index("conversion") + 0.5
    shared = {"jaxlm.errors", "jaxlm.plugins"}
    for module, depth in depths.items():
        assert not [x for x in graph[module] - shared if depths.get(x, -1) < depth], module
