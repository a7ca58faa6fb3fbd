"""Control codes in names and paths are spelled out, wherever a command prints them."""

import io
import json
import logging
import re

import pytest
from rich.table import Table
from rich.text import Text

from finalizer.base.progress import log
from finalizer.base.text import printable
from finalizer.cli import terminal
from tests.small_models import FACTORS, X, save_module

NAME = "a\x1b[31m\x1bc\x07\r\x9b\u202e[red]"
SPELLED = r"a\x1b[31m\x1bc\x07\r\x9b\u202e[red]"
RAW = re.compile("[\x07\r\x1b\x9b\u202e]")


def test_only_what_a_terminal_acts_on_is_spelled_out():
    assert printable(f"{NAME}\udcff") == f"{SPELLED}\\udcff"
    assert printable(text := "Zürich\t東京 می\u200cروم\n") == text


def test_every_command_spells_them_out(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_module("plain", FACTORS, lambda m, x: {NAME: x @ (m.a @ m.b)}, X)
    (tmp_path / "plain").rename(path := NAME.replace("[", ""))  # TensorFlow reads no such path.
    for status, *arguments in [
        (0, "finalize", path, f"{path}-out", "--server=embedded", "--all"),
        (0, "compare", path, "--reference", path),
        (0, "publish", path, f"{path}-base", "--no-verify"),
        (2, "inspect", f"{path}-absent"),
        (2, "versions", f"{path}-absent"),
        (2, "verify", path, f"--{path}"),
        (2, "graft", path, "--set", "a=1"),
        (2, "serve", f"--{path}"),
        (2, path),
    ]:
        result = cli(*arguments)
        printed = result.stdout + result.stderr
        assert result.exit_code == status and not RAW.search(printed), arguments
        assert r"\x1bc\x07" in printed, arguments
        assert arguments[0] not in ("finalize", "compare") or SPELLED in printed
    assert json.loads(cli("inspect", path, "--json").stdout)["source"] == path


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    return Screen()


def test_on_a_terminal_only_our_own_styles_are_codes(screen, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal.TextOnly(screen))
    table = Table("Name")
    table.add_row(NAME)
    for each in (table, Text(NAME)):
        terminal.console(stderr=True).print(each)
    assert list(terminal.progress_bar([1, 2], NAME)) == [1, 2]
    printed = screen.getvalue()
    assert printed.count(SPELLED) >= 2 and "\x1b[1m" in printed
    assert not any(code in printed for code in ("a\x1b[31m", "\x1bc", "\x9b", "\u202e"))


def test_text_that_the_terminal_cannot_encode_is_spelled_out():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    terminal.TextOnly(stream).write("Zürich")
    assert stream.buffer.getvalue() == rb"Z\xfcrich"


def test_the_librarys_log_spells_them_out_too(caplog):
    with caplog.at_level(logging.INFO, "finalizer"):
        log.info("Read %s: 100%%", NAME)
    assert caplog.messages == [f"Read {SPELLED}: 100%"]
