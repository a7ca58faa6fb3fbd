"""The public names: their docstrings, docs/reference/api.md, and the examples that use them."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import finalizer
from tests.serving import models

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
METHODS = [f"Client.{name}" for name in vars(finalizer.Client) if not name.startswith("_")]


def section(docstring, title):
    found = re.search(rf"^{title}:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
    return found[1] if found else ""


def entries(text):
    """The names before the colons. One entry may name several, over more than one line."""
    heads = re.findall(r"^ {4}([\w*]+(?:,\s+[\w*]+)*):", text, re.MULTILINE)
    return {name for head in heads for name in re.findall(r"\w+", head)}


@pytest.mark.parametrize("name", [*finalizer.__all__, *METHODS])
def test_each_docstring_is_complete(name):
    owner, _, attribute = name.rpartition(".")
    value = getattr(getattr(finalizer, owner) if owner else finalizer, attribute)
    docstring = ast.get_docstring(ast.parse(inspect.getsource(value).lstrip()).body[0])
    assert docstring
    is_class = inspect.isclass(value)
    if dataclasses.is_dataclass(value) or (is_class and issubclass(value, Exception)):
        return  # Users receive these, and do not call them.
    signature = inspect.signature(called := value.__init__ if is_class else value)
    arguments = section(docstring, "Args") or section(inspect.getdoc(called), "Args")
    assert entries(arguments) == set(signature.parameters) - {"self"}
    assert bool(section(docstring, "Returns")) == (signature.return_annotation != "None")
    raised = entries(section(docstring, "Raises"))
    assert raised <= set(finalizer.__all__)
    assert raised or name == "Client.close"


def test_the_reference_lists_the_public_names_and_no_others():
    rows = re.findall(r"^\| `(\w+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(finalizer.__all__)


@pytest.mark.parametrize("path", sorted(ROOT.glob("scripts/example_*.py")), ids=lambda p: p.name)
def test_the_example_scripts_use_only_public_names(path):
    used = re.findall(r"\bfinalizer\.(\w+)", path.read_text())
    assert used
    assert set(used) <= set(finalizer.__all__)


def test_serve_answers_until_its_block_ends(tmp_path):
    models.times(tmp_path / "1", 3)
    with finalizer.serve(tmp_path, "m", enable_model_warmup=False) as address:
        client = finalizer.Client(address, "m", retries=0)
        assert address.startswith("127.0.0.1:")
        assert client.predict({"x": np.float32(2)})["y"] == 6
    with client, pytest.raises(finalizer.RequestError, match="UNAVAILABLE"):
        client.status()


@pytest.mark.parametrize(
    "flags, words",
    [({"colour": 1}, "no flag --colour"), ({"port": -1}, "out of range"), ({}, "what to serve")],
)
def test_serve_refuses_bad_flags(flags, words):
    with pytest.raises(finalizer.InputError, match=words):
        finalizer.serve(**flags)
