import json
import os
import shutil
import uuid
from datetime import datetime, timezone

import pytest

import finalizer
from finalizer import InputError, publish, rollback, versions
from finalizer.storage.versioning.version_record import RECORD_FILE, record_check
from tests.release.publishing.test_publish import contents, names

MODELS = ["product", "counter", "nothing_to_cache"]


@pytest.fixture
def base(exported, tmp_path):
    for name in MODELS:
        publish(exported(name), tmp_path / "base", verify=False)
    return tmp_path / "base"


def newest_model(base):
    return versions(base).versions[-1].source


def test_each_version_says_where_it_came_from(cli, exported, tmp_path):
    model, start = exported("product"), datetime.now(timezone.utc).replace(microsecond=0)
    publish(model, tmp_path, verify=False)
    publish(model, tmp_path, server="embedded")
    publish(tmp_path / "1", tmp_path, reference=model, server="embedded")
    listed = json.loads(cli("versions", tmp_path, "--json").stdout)["versions"]
    assert [(each["number"], each["source"], each["check"]) for each in listed] == [
        (1, "product", "not checked"),
        (2, "product", "serves"),
        (3, "1", "matches"),
    ]
    assert "embedded" in listed[2]["runtimes"][0]
    assert start <= datetime.fromisoformat(listed[0]["time"]) <= datetime.now(timezone.utc)
    files = [path for path in (tmp_path / "1").rglob("*") if path.is_file()]
    assert listed[0]["bytes"] == sum(path.stat().st_size for path in files)


def test_a_match_is_remembered_while_the_files_are_the_same(exported, tmp_path):
    base, model = tmp_path / "base", shutil.copytree(exported("product"), tmp_path / "model")
    record_check(str(model), "matches", ["TF Serving, from the binary /opt/my tools/server"])
    promoted = publish(publish(model, base, server="embedded"), base, verify=False)
    shutil.copytree(promoted, base / "3")
    shutil.copytree(exported("nothing_to_cache"), model, dirs_exist_ok=True)
    publish(model, base, server="embedded")
    listed = versions(base).versions
    assert [each.check for each in listed] == ["matches", "matches", "matches", "serves"]
    assert listed[1].runtimes == ["TF Serving, from the binary server"]


def test_damaged_and_foreign_versions_are_listed_too(cli, base):
    (base / "2" / RECORD_FILE).write_text("{")
    shutil.copytree(base / "1", base / "4")
    (base / "5").mkdir()
    _, damaged, _, copied, empty = versions(base).versions
    assert "Cannot read" in damaged.problem and "no SavedModel" in empty.problem
    assert (copied.source, copied.check, copied.problem) == (None, None, None)
    assert "Version 5: It holds no SavedModel" in cli("versions", base).stdout


def test_a_source_in_the_table_stays_text(cli, exported, tmp_path):
    publish(shutil.copytree(exported("product"), tmp_path / "a"), tmp_path / "b", verify=False)
    record = tmp_path / "b" / "1" / RECORD_FILE
    record.write_text(json.dumps(json.loads(record.read_text()) | {"source": "[bold]:smile:"}))
    assert "[bold]:smile:" in cli("versions", tmp_path / "b").stdout


def test_each_rollback_goes_further_back_and_deletes_nothing(cli, base):
    before = [contents(base / number) for number in "123"]
    assert cli("rollback", base).stdout.startswith(f"Published {base / '4'}, a copy of version 2")
    second = json.loads(cli("rollback", base, "--json").stdout)
    assert (second["version"], second["restored"], second["replaced"]) == (str(base / "5"), 1, 4)
    third = cli("rollback", base)
    assert third.exit_code == 2 and "no earlier model" in third.stderr
    assert [contents(base / number) for number in names(base)] == [*before, before[1], before[0]]
    listed = versions(base).versions
    assert [each.restores for each in listed] == [None, None, None, 2, 1]
    assert [each.number for each in listed if each.rolled_back] == [2, 3, 4]


def test_a_bad_version_is_passed_over_after_later_publishes(base, exported):
    rollback(base)
    publish(exported("noisy"), base, verify=False)
    assert (rollback(base).restored, newest_model(base)) == (4, "counter")
    assert (rollback(base).restored, newest_model(base)) == (1, "product")


def test_retention_does_not_make_a_rollback_forget(base, exported):
    rollback(base)
    publish(exported("noisy"), base, verify=False, keep=3)
    assert rollback(base).restored == 4
    with pytest.raises(InputError, match="no earlier model"):
        rollback(base)


def test_only_a_named_version_undoes_a_rollback(cli, base):
    rollback(base, to=1)
    assert cli("rollback", base, "--to", 3).exit_code == 0
    assert newest_model(base) == MODELS[2]
    assert [each.number for each in versions(base).versions if each.rolled_back] == [1, 4]
    assert rollback(base).restored == 2


@pytest.mark.parametrize(
    ("path", "to", "message"),
    [
        ("", 9, "no version 9. Choose one of: 1, 2, 3"),
        ("", "2", "no version '2'"),
        ("", 3, "newest .* already"),
        ("", 1, r"base/1/variables/variables does not read back.*--to"),
        ("1", None, "not a folder of versions"),
        ("absent", None, "not a folder of versions"),
        ("1/variables", None, "holds no version"),
    ],
)
def test_a_refused_rollback_writes_nothing(path, to, message, base):
    with open(base / "1" / "variables" / "variables.data-00000-of-00001", "r+b") as file:
        file.write(b"rot")
    before = sorted(base.rglob("*"))
    with pytest.raises(InputError, match=message):
        rollback(base / path, to)
    assert sorted(base.rglob("*")) == before


def test_a_version_published_meanwhile_stays_the_newest(base, exported, monkeypatch):
    def rival(_):
        publish(exported("noisy"), base, verify=False)

    monkeypatch.setattr("finalizer.release.publishing.rollback.clean_copied_report", rival)
    with pytest.raises(InputError, match="changed during the rollback"):
        rollback(base)
    assert (sorted(os.listdir(base)), newest_model(base)) == (["1", "2", "3", "4"], "noisy")


def test_an_object_store(exported):
    base = f"ram://{uuid.uuid4().hex}/ranker"
    for name in MODELS[:2]:
        publish(exported(name), base, verify=False)
    assert (rollback(base).version, newest_model(base)) == (f"{base}/3", "product")


def test_a_model_that_finalize_matched_is_recorded_so(exported, tmp_path):
    finalizer.finalize(exported("product"), tmp_path / "finalized", server="embedded")
    publish(tmp_path / "finalized", tmp_path / "base", server="embedded")
    assert versions(tmp_path / "base").versions[0].check == "matches"
