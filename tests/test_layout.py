"""A package imports only from the rows below its own."""

import ast
from pathlib import Path

ROWS = [
    ["__init__", "__main__"],
    ["cli"],
    ["experiments"],
    ["integrations"],
    ["moe", "runtime"],
    ["schedulers"],
    ["a2a", "experts"],
    ["sm_partition", "distributed"],
    ["cuda"],
    [
        "config",
        "config_file",
        "errors",
        "files",
        "fp8",
        "_torch_private",
        "_torch_pipelining",
    ],
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row}
PACKAGE = Path(__file__).parents[1] / "overlap"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "overlap":
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


def test_imports_point_down():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), target)
        for path in PACKAGE.rglob("*.py")
        for target in imports(path)
    }
    assert ("runtime", "a2a") in edges
    assert [edge for edge in edges if ROW_OF[edge[0]] > ROW_OF[edge[1]]] == []
    assert not edges & {("a2a", "experts"), ("experts", "a2a")}
