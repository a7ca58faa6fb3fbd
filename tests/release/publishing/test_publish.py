import errno
import json
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from finalizer import InputError, MismatchError, publish, verify
from finalizer.serving.protocol.codec import decode
from finalizer.serving.protocol.warmup import WARMUP_FILE, read_warmup, write_warmup
from finalizer.storage.files import list_folder, remove_tree
from finalizer.storage.versioning import numbering, versions
from finalizer.storage.versioning.version_record import RECORD_FILE
from tests.small_models import FACTORS, ROWS, X, save_module


def contents(folder):
    """The model's files, without the record of the version."""
    found = {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    return {path: content for path, content in found.items() if path != Path(RECORD_FILE)}


def names(base):
    return sorted(os.listdir(base))


def warmup_of(version):
    return [log.predict_log.request for log in read_warmup(str(version))]


def test_a_version_is_the_model_plus_warmup(exported, tmp_path):
    before = contents(exported("vocabulary"))
    version = Path(publish(exported("vocabulary"), tmp_path / "base", server="embedded"))
    assert version == tmp_path / "base" / "1"
    assert names(tmp_path / "base") == ["1"]
    published = contents(version)
    assert published.pop(Path(WARMUP_FILE))
    assert published == before == contents(exported("vocabulary"))
    assert verify(version, exported("vocabulary"), server="embedded").verdict == "matches"


def test_warmup_never_writes_state(exported, tmp_path):
    version = publish(exported("counter"), tmp_path, server="embedded")
    assert {request.model_spec.signature_name for request in warmup_of(version)} == {"read"}


def test_warmup_choices(exported, tmp_path):
    own = shutil.copytree(exported("product"), tmp_path / "own")
    write_warmup(own, [("serving_default", {"x": np.ones((5, 4), np.float32)})])
    base, options = tmp_path / "base", {"server": "embedded"}
    assert warmup_of(publish(own, base, **options)) == warmup_of(own)
    assert warmup_of(publish(own, base, inputs=ROWS, **options)) == warmup_of(own)
    given = warmup_of(publish(own, base, inputs=ROWS, warmup="real", **options))
    np.testing.assert_array_equal(decode(given[-1].inputs["x"]), ROWS["x"])
    assert warmup_of(publish(exported("product"), base, warmup=False, **options)) == []


def test_one_weight_off_by_one_percent_publishes_nothing(cli, exported, tmp_path):
    b = FACTORS["b"].copy()
    b[3, 1] *= 1.01
    off = save_module(tmp_path / "off", {**FACTORS, "b": b}, lambda m, x: {"y": x @ (m.a @ m.b)}, X)
    base, reference = tmp_path / "models" / "ranker", exported("product")
    result = cli("publish", off, base, "--reference", reference, "--server", "embedded")
    assert result.exit_code == 1
    assert names(tmp_path) == ["off"]
    publish(reference, base, verify=False)
    with pytest.raises(MismatchError):
        publish(off, base, reference=reference, server="embedded", keep=1)
    assert names(base) == ["1"]


def test_the_command_says_serves_or_matches(cli, exported, tmp_path):
    model, base = exported("product"), tmp_path / "base"
    first = json.loads(cli("publish", model, base, "--server", "embedded", "--json").stdout)
    assert (first["check"]["verdict"], first["check"]["model"]) == ("serves", str(model))
    second = cli("publish", first["version"], base, "--reference", model, "--server", "embedded")
    assert "The model matches" in second.stdout
    assert second.stdout.endswith(f"Published {base / '2'}\n")


def test_the_number_is_above_all_that_a_server_would_see(exported, tmp_path):
    for name in ("9", "00000123", "temp-900", "v700", "800.tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "200").write_text("a file counts too")
    assert publish(exported("product"), tmp_path, verify=False) == str(tmp_path / "201")


def test_concurrent_publishers_each_get_a_whole_version(exported, tmp_path):
    model, base = exported("product"), tmp_path / "base"
    with ThreadPoolExecutor(8) as pool:
        published = list(pool.map(lambda _: publish(model, base, verify=False), range(16)))
    assert sorted(int(Path(each).name) for each in published) == list(range(1, 17))
    assert len(names(base)) == 16
    assert all(contents(Path(each)) == contents(model) for each in published)


def test_a_publisher_that_loses_the_race_takes_the_next_number(exported, tmp_path, monkeypatch):
    rename = os.rename

    def rival_first(staged, destination):
        if destination.endswith("/1"):
            shutil.copytree(exported("counter"), destination)
        rename(staged, destination)

    monkeypatch.setattr(os, "rename", rival_first)
    assert publish(exported("product"), tmp_path, verify=False) == str(tmp_path / "2")
    assert contents(tmp_path / "1") == contents(exported("counter"))


def test_retention_deletes_only_old_models_and_never_the_source(exported, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "1").mkdir()
    for _ in range(3):
        publish(exported("product"), tmp_path, verify=False)
    publish(tmp_path / "2", tmp_path, verify=False, keep=2)
    assert names(tmp_path) == ["1", "2", "4", "5", "notes"]


def test_object_stores(exported):
    base = f"ram://{uuid.uuid4().hex}/ranker"
    first = publish(exported("vocabulary"), base, server="embedded")
    second = publish(first, base, reference=exported("vocabulary"), server="embedded")
    third = publish(exported("vocabulary"), base, verify=False, keep=2)
    assert versions.list_versions(base) == [(2, second), (3, third)]
    assert verify(second, third, server="embedded").verdict == "matches"


def test_retention_in_an_object_store_tells_1_from_10(exported):
    base = f"ram://{uuid.uuid4().hex}/ranker"
    for _ in range(11):
        publish(exported("product"), base, verify=False)
    publish(exported("product"), base, verify=False, keep=3)
    assert [number for number, _ in versions.list_versions(base)] == [10, 11, 12]
    assert verify(f"{base}/10", exported("product"), server="embedded").verdict == "matches"


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ("model/versions", {}, "inside the model"),
        ("other", {}, "SavedModel itself"),
        ("other/saved_model.pb", {}, "is a file"),
        ("base", {"warmup": "real"}, "Give them with --inputs"),
        ("base", {"warmup": "no"}, "warmup takes True, False"),
        ("base", {"keep": 0}, "1 or more"),
        ("base", {"server": "127.0.0.1:1"}, "only `verify`"),
        ("base", {"verify": False, "inputs": ROWS}, "for the check"),
    ],
)
def test_bad_usage_writes_nothing(base, options, message, exported, tmp_path):
    for name in ("model", "other"):
        shutil.copytree(exported("product"), tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        publish(tmp_path / "model", tmp_path / base, **options)
    assert sorted(tmp_path.rglob("*")) == before


def test_retention_leaves_what_an_old_version_links_to(exported, tmp_path):
    source, old = tmp_path / "export", tmp_path / "base" / "1"
    shutil.copytree(exported("product"), source)
    old.mkdir(parents=True)
    shutil.copy(source / "saved_model.pb", old)
    (old / "variables").symlink_to(source / "variables")
    before = contents(source)
    publish(source, tmp_path / "base", keep=1, verify=False)
    assert names(tmp_path / "base") == ["2"]
    assert contents(source) == before


def test_retention_spares_every_version_that_a_kept_one_links_through(exported, tmp_path):
    base = tmp_path / "base"
    for number in "1234":
        shutil.copytree(exported("product"), base / number)
    for number, target in (("3", "2"), ("4", "3")):
        shutil.rmtree(base / number / "variables")
        (base / number / "variables").symlink_to(f"../{target}/variables")
    publish(exported("product"), base, keep=2, verify=False)
    assert names(base) == ["2", "3", "4", "5"]
    assert verify(base / "4", exported("product"), server="embedded").verdict == "matches"


@pytest.fixture(params=["attribute", "file"])
def base(request, tmp_path, monkeypatch):
    """A base on a file system with extended attributes, and on one without."""

    def unsupported(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    if request.param == "file":
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    return tmp_path / "models" / "ranker"


def test_the_number_of_a_deleted_version_is_not_used_again(base, exported):
    shutil.copytree(exported("product"), base / "1")  # From a release that kept no record.
    for expected in "23":
        newest = publish(exported("product"), base, verify=False)
        assert names(base) == ["1", expected]
        shutil.rmtree(newest)
    copied = shutil.copytree(base.parent, base.parent.with_name("copy")) / base.name
    assert publish(exported("product"), copied, verify=False) == str(copied / "4")


def test_concurrent_publishers_with_retention_share_no_number(base, exported):
    model = exported("product")
    with ThreadPoolExecutor(6) as pool:
        published = pool.map(lambda _: publish(model, base, verify=False, keep=1), range(36))
        assert sorted(int(Path(each).name) for each in published) == list(range(1, 37))
    assert names(base)[-1] == "36"


def test_an_object_store_remembers_the_number_too(exported):
    base = f"ram://{uuid.uuid4().hex}/ranker"
    remove_tree(publish(exported("product"), base, verify=False))
    assert publish(exported("product"), base, verify=False) == f"{base}/2"
    assert list_folder(base) == ["2"]


def test_a_number_that_cannot_be_recorded_is_published_with_a_warning(
    exported, tmp_path, monkeypatch, caplog
):
    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "setxattr", read_only, raising=False)
    monkeypatch.setattr(numbering, "write_atomically", read_only)
    assert publish(exported("product"), tmp_path, verify=False) == str(tmp_path / "1")
    assert "Do not delete the newest version" in caplog.text


def test_a_record_from_a_newer_release_is_refused(exported, tmp_path):
    (tmp_path / ".base.finalizer-versions.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="newer release"):
        publish(exported("product"), tmp_path / "base", verify=False)
