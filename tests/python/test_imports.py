"""Nothing heavy is imported before it is used."""

import os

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
    for command in ("run", "inspect", "plan", "convert", "launch"):
        assert "Usage" in run_program(command, "--help", env=broken, check=True).stdout
