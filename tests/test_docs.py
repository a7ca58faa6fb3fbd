"""Runs the Python examples in README.md, CONTRIBUTING.md and docs/.

A word after the language of a code block says how:

    ```python              runs on both TensorFlow lines
    ```python estimator    runs only where tf.estimator exists; likewise `keras3` and `jax`
    ```python fragment     cannot run by itself, so only its calls of finalizer are checked
    ```python append       goes into the file that its first line names, in a copy of the project

The blocks of one page that have the same word run in order, as one program, in an empty folder.
"""

import ast
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

import finalizer

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^ *```python *(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def examples():
    """The code blocks, by page and word."""
    found = defaultdict(list)
    for page in PAGES:
        for word, code in BLOCK.findall(page.read_text()):
            found[page.relative_to(ROOT).as_posix(), word].append(textwrap.dedent(code))
    return found


def cases(*words):
    return [
        pytest.param(
            "\n".join(blocks),
            id=f"{page} {word}".strip(),
            marks=[getattr(pytest.mark, word)] if word in ("estimator", "keras3", "jax") else [],
        )
        for (page, word), blocks in examples().items()
        if word in words
    ]


def test_every_block_has_a_known_word():
    known = {"", "estimator", "keras3", "jax", "fragment", "append"}
    assert {word for _, word in examples()} <= known


@pytest.mark.parametrize("program", cases("", "estimator", "keras3", "jax"))
def test_the_examples_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(program)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.quick
@pytest.mark.parametrize("program", cases("fragment"))
def test_the_fragments_call_public_names_with_arguments_that_they_take(program):
    for node in ast.walk(ast.parse(program)):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="finalizer"), attr=name)):
                assert name in finalizer.__all__
                keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(getattr(finalizer, name)).bind_partial(*node.args, **keywords)


@pytest.mark.slow
def test_an_op_and_a_guarded_rule_each_take_one_source_file(tmp_path):
    for folder in ("finalizer", "tests", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    blocks = examples()["CONTRIBUTING.md", "append"]
    paths = [block.splitlines()[0].removeprefix("# ") for block in blocks]
    assert [Path(each).parts[0] for each in paths] == ["finalizer", "tests"] * 2
    for path, block in zip(paths, blocks, strict=True):
        with open(tmp_path / path, "a") as file:
            file.write(block)

    records = "tests/graph/test_op_records.py"
    tests = [
        f"{records}::test_every_record_has_a_case",
        f"{records}::test_tensorflow_does_what_the_record_says[Atan]",
        paths[-1],
    ]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "4 passed" in run.stdout


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.quick
def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"
