"""Nothing heavy is imported before it is used, and no import goes in a circle."""

import ast
import graphlib
import os
from pathlib import Path

import headrace
from support.models import run_program, run_python

OPTIONAL = [
    "transformers",
    "diffusers",
    "accelerate",
    "peft",
    "deepspeed",
    "safetensors",
    "huggingface_hub",
    "transformer_engine",
]


def test_the_package_alone_does_not_import_torch():
    code = (
        "import sys, headrace; headrace.BudgetError; print('torch' in sys.modules, 'headrace._engine' in sys.modules)"
    )
    assert run_python(code) == "False False\n"


def test_no_public_name_imports_dynamo_or_an_optional_package(tmp_path):
    for name in OPTIONAL:
        (tmp_path / f"{name}.py").write_text(f"print('imported {name}')")
    code = """
import importlib, pkgutil, sys, headrace, headrace.compat
for name in headrace.__all__:
    getattr(headrace, name)
modules = pkgutil.walk_packages(headrace.compat.__path__, "headrace.compat.")
found = [importlib.import_module(each.name) for each in modules]
print(len(found) > 20, "torch._dynamo" in sys.modules, "sympy" in sys.modules)
"""
    assert run_python(code, env=os.environ | {"PYTHONPATH": str(tmp_path)}) == "True False False\n"


def test_help_needs_no_python():
    broken = {"PYTHONHOME": "/nowhere"}
    for command in ("run", "exec", "inspect", "plan", "convert", "launch"):
        assert "Usage" in run_program(command, "--help", env=broken, check=True).stdout


def imported_names(node):
    """Imports inside functions count too, since that is where cycles hide. Those for the type checker alone do not."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_names(child)


def imports_among_own_modules():
    root = Path(headrace.__file__).parent.parent
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "headrace").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        named = (
            name if name in paths else name.rpartition(".")[0] for name in imported_names(ast.parse(path.read_text()))
        )
        graph[module] = {name for name in named if name in paths} - {module}
    return graph


def test_modules_import_in_no_cycle():
    graph = imports_among_own_modules()
    assert "headrace.streaming.dispatch" in graph["headrace.streaming.handle"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error names a cycle.


def test_folders_import_in_no_cycle():
    def top(module):
        return ".".join(module.split(".")[:2])

    graph = {}
    for module, imported in imports_among_own_modules().items():
        graph.setdefault(top(module), set()).update(set(map(top, imported)) - {top(module)})
    assert "headrace.streaming" in graph["headrace.loading"]
    graphlib.TopologicalSorter(graph).prepare()
