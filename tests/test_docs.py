"""Runs the Python examples in README.md, CONTRIBUTING.md and docs/.

A word after the language of a code block says how:

    ```python              runs on both TensorFlow lines
    ```python estimator    runs only where tf.estimator exists; likewise `keras3` and `jax`
    ```python hub          runs where transformers is, on tiny random models under the same names
    ```python shell        prepares the files for the page's ```sh run block, which runs in bash
    ```python fragment     cannot run by itself, so only its calls of finalizer are checked
    ```python append       goes into the file that its first line names, in a copy of the project

The blocks of one page that have the same word run in order, as one program, in an empty folder.
"""

import ast
import inspect
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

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
    known = {"", "estimator", "keras3", "jax", "hub", "shell", "fragment", "append"}
    assert {word for _, word in examples()} <= known


@pytest.mark.parametrize("program", cases("", "estimator", "keras3", "jax"))
def test_the_examples_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(program)


def run_example(program):
    Path("example.py").write_text(program)
    return runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
@pytest.mark.estimator
def test_the_hugging_face_models_answer_as_in_transformers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Importing transformers sets a variable under which tf.estimator no longer imports.
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        transformers = pytest.importorskip("transformers", reason="the extra `hub` is absent")
        save_tiny_models(transformers)
        page = run_example("\n".join(examples()["docs/how-to/hugging-face.md", "hub"]))
    request = {key: tf.constant(value) for key, value in page["request"].items()}
    assert page["tokens"].tolist() == page["generate"](**request)["tokens"].numpy().tolist()
    request = {key: tf.constant([[1, 1, 1]]) for key in request}
    served = tf.saved_model.load("models/encoder/1").signatures["serving_default"](**request)
    np.testing.assert_allclose(
        served["embedding"], page["embed"](**request)["embedding"], atol=1e-5
    )


def save_tiny_models(transformers):
    """`from_pretrained` prefers a folder to the hub's model of that name."""
    letters = transformers.models.gpt2.tokenization_gpt2.bytes_to_unicode().values()
    Path("vocab.json").write_text(json.dumps({each: n for n, each in enumerate(letters)}))
    Path("merges.txt").write_text("#version: 0.2\n")
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\non\n")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 257}
    tiny = {
        "sentence-transformers/all-MiniLM-L6-v2": (
            transformers.TFBertModel(transformers.BertConfig(intermediate_size=8, **sizes)),
            transformers.BertTokenizerFast("vocab.txt"),
        ),
        "distilbert/distilgpt2": (
            transformers.TFGPT2LMHeadModel(transformers.GPT2Config(eos_token_id=256, **sizes)),
            transformers.GPT2TokenizerFast("vocab.json", "merges.txt"),
        ),
    }
    for name, (model, tokenizer) in tiny.items():
        model.build_in_name_scope()
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.mark.slow
@pytest.mark.keras3
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is absent")
def test_three_commands_lead_from_a_keras_file_to_its_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/how-to/keras-file.md"
    run_example("\n".join(examples()[page, "shell"]))
    (commands,) = re.findall(r"^```sh run\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert len(commands.splitlines()) == 3
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"8500": a.getsockname()[1], "8501": b.getsockname()[1]}
    commands = re.sub("850[01]", lambda usual: str(ports[usual[0]]), commands)
    script = f"set -e; trap 'kill $! && wait' EXIT\n{commands}"
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    run = subprocess.run(
        ["bash", "-c", script],
        env=os.environ | {"PATH": path, "no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    answer = json.loads(run.stdout[run.stdout.rindex("{") :])["predictions"]
    expected = tf.keras.models.load_model("model.keras")(np.array([[1.0, 2, 3]]))
    np.testing.assert_allclose(answer, expected, atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("program", cases("hub", "fragment"))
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
