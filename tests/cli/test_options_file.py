"""`[tool.finalizer]` and --config."""

import json
import os

import pytest
import typer

from finalizer import InputError
from finalizer.cli.app import app
from finalizer.cli.options_file.keys import keys_of
from finalizer.cli.options_file.merging import merged
from finalizer.serving.embedded.flags import parse_flags

pytestmark = pytest.mark.quick

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(text):
    with open("pyproject.toml", "w") as file:
        file.write(f"[tool.finalizer]\n{text}")


def words(line):
    name, *rest = line.split()
    return " ".join(merged(name, rest, COMMANDS).words)


def test_the_file_changes_what_a_command_does_and_the_report_says_so(cli, exported):
    def report(*flags):
        return json.loads(cli("inspect", exported("product"), "--json", *flags).stdout)

    write('exact = true\nforbid = ["*"]\nkeep = 3')
    assert (
        "Options from pyproject.toml: exact, forbid" in cli("inspect", exported("product")).stderr
    )
    found = report("--max-growth", "1MB")
    assert (found["exact"], found["cached"], found["options_file"]) == (True, [], "pyproject.toml")
    assert found["options"] == {"exact": True, "forbid": ["*"], "max-growth": "1MB"}
    assert report("--unset", "forbid")["cached"] and not report("--no-config")["exact"]


def test_flags_win_over_a_commands_table_and_that_over_shared_keys():
    write("""keep = 1\nno_warmup = true\nimage = ["a", "b"]\nbatching = true
        [tool.finalizer.publish]\nkeep = 2\nbatching = false""")
    assert words("publish") == "--no-warmup --image=a --image=b --keep=2"
    assert words("publish --keep 3 --image=c --real-warmup") == "--keep 3 --image=c --real-warmup"
    assert words("verify -- --image") == "--image=a --image=b --batching -- --image"
    assert words("versions") == ""


def test_shared_keys_go_only_where_they_can_be_used():
    write('max-drift = 0.1\nlabel = "canary"\nmodel-name = "m"\nserver = "embedded"')
    assert words("finalize") == words("verify") == "--server=embedded"
    assert "--max-drift=0.1" in words("finalize --tables int8")
    assert words("publish") == "--max-drift=0.1 --server=embedded"
    assert "--label=canary" in words("publish --model-config f")
    assert words("verify --server h:1 --version 2") == "--model-name=m --server h:1 --version 2"


def test_paths_are_relative_to_the_file(project, monkeypatch):
    write("""inputs = "data/r.npz"\ntags = ["serve", "gpu"]\nreference = "ram://a/b"
        [tool.finalizer.finalize]\nasset = { "w.txt" = "w.txt" }\ntolerance = { "*" = 1e-3, y = 1 }
        set = { a = "a.npy", b = [1, 2], c = "text" }\nfrom = { "run/c-1" = { x = ["y", "z"] } }""")
    (project / "sub").mkdir()
    (project / "sub" / "pyproject.toml").write_text("[project]\nname = 'broken")
    monkeypatch.chdir("sub")
    assert words("finalize") == (
        "--inputs=../data/r.npz --tags=serve,gpu --asset=w.txt=../w.txt --tolerance=*=0.001 "
        '--tolerance=y=1 --set=a=../a.npy --set=b=[1, 2] --set=c="text" '
        "--from=../run/c-1 --map=x=y --map=x=z"
    )
    assert "--reference=ram://a/b" in words("verify")


def test_the_servers_flags(project):
    (project / "etc").mkdir()
    (project / "etc" / "a.toml").write_text(
        'model-name = "m"\n[serve]\nmodel_base_path = "b"\nenable-model-warmup = false\nport = 1'
    )
    given = merged("serve", ["--config", "etc/a.toml", "--port=2"], COMMANDS).words
    flags = parse_flags([each for each in given if each not in ("--config", "etc/a.toml")])
    assert (flags.model_name, flags.model_base_path) == ("m", "etc/b")
    assert (flags.enable_model_warmup, flags.port) == (False, 2)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_key(name):
    special = {"from": '{ a = { b = "c" } }', "set": "{ a = 1 }", "asset": '{ a = "b" }'}
    for key in keys_of(name, COMMANDS[name]).values():
        if key.name not in ("config", "no-config", "unset", "map"):
            value = "true" if key.is_switch or key.is_boolean else special.get(key.name, '"1"')
            write(f"[tool.finalizer.{name}]\n{key.name} = {value}")
            assert words(name).startswith(key.flags[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-drfit = 0.1", "unknown key 'max-drfit'. Did you mean 'max-drift'"),
        ("verify = false", "Did you mean 'no-verify'"),
        ("[tool.finalizer.publsh]\nkeep = 1", "Did you mean 'publish'"),
        ("[tool.finalizer.verify]\nkeep = 1", "table verify.*an option of publish"),
        ("config = 'other.toml'", "only for the command line"),
        ("max-drift = 1\nmax_drift = 2", "given twice"),
        ("exact = 'false'", "exact takes true or false"),
        ("keep = [1]", "keep takes text or a number"),
        ("inputs = 3", "inputs takes a path"),
        ("from = 'a'", "from takes a table"),
        ("format-version = 2", "Upgrade"),
        ("keep = \n", "not valid TOML.*line 2"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (2 << 20), "the limit", id="large"),
    ],
)
def test_any_command_finds_a_fault(text, message):
    write(text)
    with pytest.raises(InputError, match=f"pyproject.toml.*{message}"):
        words("versions")
    assert words("versions --no-config") == "--no-config" and words("versions --help") == "--help"


@pytest.mark.parametrize("heading", ["tool.finaliser", "tool.tf-finalizer", "tools.finalizer"])
def test_a_mistyped_heading_is_not_ignored(project, heading):
    (project / "pyproject.toml").write_text(f"[{heading}]\nmax-drift = 0.1")
    with pytest.raises(InputError, match=r"Did you mean \[tool.finalizer\]"):
        words("publish")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(project, encoding):
    (project / "pyproject.toml").write_bytes("[tool.finalizer]\r\nkeep = 2\r\n".encode(encoding))
    assert words("publish") == "--keep=2"


def test_the_search_stays_in_the_repository_and_with_the_user(project, monkeypatch):
    write("keep = 2")
    (project / "sub").mkdir()
    monkeypatch.chdir("sub")
    if os.getuid() == 0:
        os.chown(project / "pyproject.toml", 12345, -1)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(InputError, match="belongs to another user"):
        words("publish")
    assert words("publish --config ../pyproject.toml").startswith("--keep=2")
    (project / "sub" / ".git").mkdir()
    assert words("publish") == ""


def test_no_secret_is_recorded(cli):
    write('server = "https://ann:hunter2@host/?token=hunter2"\nprivate-key = "hunter2"')
    result = cli("verify", "--reference", "absent", "--json")
    assert json.loads(result.stdout)["options"]["server"] == "https://***@host/?***"
    assert "hunter2" not in result.stdout + result.stderr
