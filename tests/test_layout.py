"""A package imports only from the rows below its own, and no files import each other."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROWS = [
    ["__init__", "__main__"],
    ["cli"],
    ["experiments"],
    ["integrations", "deep_ep"],
    ["moe"],
    ["runtime"],
    ["schedulers"],
    ["a2a", "experts", "router"],
    ["sm_partition", "distributed"],
    ["cuda"],
    ["config_file", "_torch_pipelining"],
    ["config"],
    ["files", "config_errors"],
    ["errors", "fp8", "_torch_private", "_torch_foreach"],
    ["patching"],
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row}
PACKAGE = Path(__file__).parents[1] / "overlap"


def sources():
    """Each file's text, by the name of its module."""
    paths = (path.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("*.py"))
    return {
        ".".join(path.with_suffix("").parts).removesuffix(".__init__"): (
            PACKAGE.parent / path
        ).read_text()
        for path in paths
    }


def imports(modules):
    """The modules that each one names in an import: also for types, and inside functions."""

    def targets(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        assert node.level == 0, "imports are absolute"
        members = (f"{node.module}.{alias.name}" for alias in node.names)
        return [member if member in modules else node.module for member in members]

    return {
        name: {target for node in ast.walk(ast.parse(text)) for target in targets(node)}
        & modules.keys()
        for name, text in modules.items()
    }


def upward(graph):
    def package(module):
        return (module + ".__init__").split(".")[1]

    edges = {(package(name), package(target)) for name in graph for target in graph[name]}
    return sorted((a, b) for a, b in edges if a != b and ROW_OF[a] >= ROW_OF[b] and ROW_OF[a] > 0)


def test_imports_point_down():
    graph = imports(sources())
    assert "overlap.a2a" in graph["overlap.runtime.engine"]
    assert upward(graph) == []


def test_no_files_import_each_other():
    assert "overlap.runtime.engine" in TopologicalSorter(imports(sources())).static_order()


@pytest.mark.parametrize(
    "line",
    [
        "if TYPE_CHECKING:\n    from overlap.runtime.runtime import Runtime",
        "def late():\n    from overlap.runtime import Runtime",
        "import overlap.runtime.runtime",
    ],
)
def test_a_planted_cycle_is_found(line):
    modules = sources()
    modules["overlap.runtime.sharding"] += line
    with pytest.raises(CycleError):
        TopologicalSorter(imports(modules)).prepare()


def test_a_planted_import_from_the_same_row_is_found():
    modules = sources()
    modules["overlap.experts.base"] += "from overlap import a2a"
    assert upward(imports(modules)) == [("experts", "a2a")]
