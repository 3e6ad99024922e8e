"""The manual's snippets run, its links lead somewhere, and its reference is the real interface."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headrace
from support import gguf_families
from support.architectures import UNTESTED
from support.models import PROGRAM, run_program
from support.pipelines import stable_diffusion

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
COMMANDS = ("chat", "run", "serve", "exec", "inspect", "plan", "convert", "launch", "doctor")


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The others install and test. A server would never end."""
    lines = (line for block in snippets(page, "sh") for line in block.splitlines())
    return [line for line in lines if line.startswith("headrace ") and not line.startswith("headrace serve")]


def program_of(blocks):
    lines = "".join(blocks).splitlines(keepends=True)
    heading = [line for line in lines if line.startswith(("#include", "namespace"))]
    return "".join([*heading, "int main() {\n", *(line for line in lines if line not in heading), "}\n"])


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "README.md" else [pytest.mark.exhaustive])
        for page in PAGES
        if snippets(page, "python") or snippets(page, "cpp") or commands(page)
    ],
)
def test_the_snippets_run(page, tmp_path):
    """A page's Python is one program, but for scripts that have names. Then come its commands, then its C++."""

    def run(*command):
        environment = os.environ | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, input="Hello\n", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    if page == "gguf.md":
        gguf_families.make("llama", tmp_path)[0].rename(tmp_path / "model.gguf")
    if page == "generating.md":
        Image.new("RGB", (64, 64), "red").save(tmp_path / "photo.jpg")
    if page == "programs.md":
        stable_diffusion().save_pretrained(tmp_path / "stable-diffusion")
        (tmp_path / "zero3.json").write_text(snippets(page, "json")[0])
    (tmp_path / "train.py").touch()
    for block in snippets(page, "python"):
        with (tmp_path / (name[1] if (name := re.match(r"# (\w+\.py)\n", block)) else "train.py")).open("a") as script:
            script.write(block)
    run(sys.executable, "train.py")
    for command in commands(page):
        run("bash", "-c", command)
    if blocks := snippets(page, "cpp"):
        (tmp_path / "main.cpp").write_text(program_of(blocks))
        (tmp_path / "CMakeLists.txt").write_text(snippets("cpp.md", "cmake")[0])
        run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={ROOT / 'build/prefix'}")
        run("cmake", "--build", "build")
        run("build/app")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_tests_exist(page):
    text = PAGES[page].read_text()
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for name in re.findall(r"`((?:\w+/)?(?:test_\w+\.py|\w+_test\.cpp))`", text):
        assert list((ROOT / "tests").rglob(name)), name


def test_the_list_of_models_names_every_exception():
    named = set(re.findall(r"`(\w+)`", PAGES["testing.md"].read_text().partition("causal language models in")[2]))
    assert named & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() == UNTESTED


def table_under(heading):
    """The reference's rows, by each name in their first column."""
    table = PAGES["reference.md"].read_text().partition(heading)[2].partition("\n#")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines() if line.startswith("| `")]
    return {name: row for row in rows for name in re.findall(r"`([\w-]+)`", row[0])}


# How the reference names a type that the source annotates in another way.
TYPE_WORDS = {"PathLike": "path", "Size": "size", "DTypeLike": "dtype", "Callable": "function", "Model": "Module"}
TYPE_WORDS |= {"Config": "`dict` or path", "AdapterArgument": "path, Hub name or `False`"}


def test_the_reference_gives_each_arguments_type_and_default():
    rows = table_under("### Arguments")
    for function in filter(inspect.isfunction, (getattr(headrace, name) for name in headrace.__all__)):
        arguments = ast.parse(inspect.getsource(function)).body[0].args
        annotations = {each.arg: ast.unparse(each.annotation) for each in (*arguments.args, *arguments.kwonlyargs)}
        for name, parameter in inspect.signature(function).parameters.items():
            assert name in rows, f"The table of arguments needs a row for {name}."
            _, types, default, *_ = rows[name]
            if name not in annotations:
                assert types == "keywords"
                continue
            if parameter.default is not parameter.empty:
                assert f"`{parameter.default!r}`".replace("'", '"') in default, name
            for kind in set(re.sub(r"\[.*\]|[\w.]*\.|'", "", annotations[name]).split(" | ")) - {"None", "Any"}:
                assert TYPE_WORDS.get(kind, kind).lower() in types.lower(), (name, kind)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_gives_each_options_value_and_default(command):
    rows = table_under("### Options")
    for entry in re.split(r"\n(?=  -)", run_program(command, "--help").stdout)[2:]:
        name, value = re.match(r"  (?:-\w,)?(--[\w-]+)\S*(?: ([A-Z]+)\b)?", entry).groups()
        assert f"`{value}`" in rows[name][1] if value else rows[name][1] == "", name
        if default := re.search(r"\(default: (.*)\)", entry):
            assert default[1] in rows[name][2], name


def test_the_reference_has_every_argument_and_option():
    text = PAGES["reference.md"].read_text()
    for name in set(headrace.__all__) - {"__version__"}:
        if inspect.isclass(public := getattr(headrace, name)):
            assert f"`{name}`" in text
        else:
            listed = re.search(rf"^\| `{name}\((.*?)\)`", text, re.MULTILINE)[1]
            assert re.findall(r"\w+", listed) == list(inspect.signature(public).parameters)
    for command in COMMANDS:
        shown = set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", run_program(command, "--help").stdout, re.MULTILINE))
        assert set(re.findall(r"--[\w-]+", re.search(rf"^\| \[`{command}\b.*", text, re.MULTILINE)[0])) == shown - {
            "--help"
        }
