"""`publish --label`, `promote` and `rollback` keep a model config file."""

import json
import shutil
import uuid

import pytest

import finalizer
from finalizer import CheckError, InputError, MismatchError, promote, rollback, versions
from finalizer.release.publishing.replicas import Replicas
from finalizer.storage.versioning.deployments import RECORD_NAME
from finalizer.storage.versioning.model_config import ModelConfig
from tests.release.publishing.test_gate import GATE, numbers, scaled
from tests.serving.behaviour.harness import config_text, entry


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {factor: scaled(root / str(factor), factor) for factor in (1, 3)}


class Site:
    def __init__(self, folder, models):
        self.base, self.config, self.models = folder / "ranker", folder / "models.config", models
        self.options = {"model_config": self.config, "wait": 0}

    def publish(self, label=None, factor=1, **more):
        options = {"verify": "server" in more} | (self.options | {"label": label} if label else {})
        return finalizer.publish(self.models[factor], self.base, **options | more)

    def promote(self, **more):
        return promote(self.base, **self.options | more)

    def rollback(self, to=None):
        return rollback(self.base, to, **self.options)

    def state(self):
        """The pinned versions, the stable one and the canary."""
        model = ModelConfig(str(self.config)).models["ranker"]
        return sorted(model.pinned), model.labels.get("stable"), model.labels.get("canary")

    def write(self, more="", base_path=None):
        self.config.write_text(config_text(entry("ranker", base_path or self.base, more)))


@pytest.fixture
def site(tmp_path, models):
    return Site(tmp_path, models)


def test_a_canary_is_published_promoted_and_rolled_back(site, cli):
    def run(*words):
        result = cli(*words, site.base, "--model-config", site.config, "--wait=0")
        assert result.exit_code == 0, result.stderr
        return result.stdout.splitlines()[-1]

    canary = ("publish", site.models[1], "--no-verify", "--label=canary")
    assert run(*canary) == "Labels: canary 1, stable 1."
    run(*canary)
    assert site.state() == ([1, 2], 1, 2)
    assert run("promote") == "Promoted version 2. Labels: canary 2, stable 2."
    assert site.state() == ([1, 2], 2, 2)
    assert run("rollback").startswith("Went back to version 1, in place of version 2.")
    assert (site.state(), numbers(site.base)) == (([1], 1, 1), [1, 2])
    listed = [(each.labels, each.pinned, each.rolled_back) for each in versions(site.base).versions]
    assert listed == [(["canary", "stable"], True, False), ([], False, True)]
    assert "(canary, stable)" in cli("versions", site.base).stdout


def test_a_rollback_withdraws_a_canary_first_and_returns_only_to_what_was_stable(site):
    for label in ("stable", "stable", "canary", "canary"):
        site.publish(label)
    assert site.state() == ([1, 2, 4], 2, 4)
    site.promote()
    site.publish("canary")
    assert site.state() == ([2, 4, 5], 4, 5)
    steps = [(each.replaced, each.restored) for each in (site.rollback() for _ in range(3))]
    assert (steps, site.state()) == ([(5, 4), (4, 2), (2, 1)], ([1], 1, 1))
    with pytest.raises(InputError, match="no earlier model"):
        site.rollback()
    assert site.rollback(4).labels == {"stable": 4, "canary": 4}
    assert [each.number for each in versions(site.base).versions if each.rolled_back] == [1, 2, 5]


def test_a_label_moves_only_after_its_version_was_pinned_for_a_while(site, monkeypatch):
    for _ in range(2):
        site.publish()
    site.write()
    pauses = []
    monkeypatch.setattr(
        Replicas, "pause", lambda *_: pauses.append((site.state(), numbers(site.base)))
    )
    site.publish("canary")
    # A server that still followed the newest version would unload 2 as soon as 3 appeared.
    assert pauses == [(([2], 2, None), [1, 2]), (([2, 3], 2, None), [1, 2, 3])]
    site.promote()
    site.rollback()
    assert len(pauses) == 2
    site.rollback()
    assert (pauses[2][0], site.state()) == (([1, 2], 2, 2), ([1], 1, 1))


def test_an_interrupted_wait_unpins_the_version(site, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    site.publish("stable")
    before = site.config.read_text()
    monkeypatch.setattr(Replicas, "pause", interrupt)
    with pytest.raises(KeyboardInterrupt):
        site.publish("canary")
    assert site.config.read_text() == before


def test_a_rollback_during_the_wait_is_not_undone(site, monkeypatch, cli):
    site.publish("stable")
    site.publish("stable")
    monkeypatch.setattr(Replicas, "pause", lambda *_: site.rollback())
    options = ("--no-verify", "--label=stable", "--model-config", site.config, "--json")
    result = cli("publish", site.models[1], site.base, *options)
    assert result.exit_code == 1 and "3 is published. Another job changed" in result.stderr
    assert json.loads(result.stdout)["version"] == str(site.base / "3")
    assert site.state() == ([1], 1, None)


def test_pins_and_labels_set_by_hand_stay(site):
    for _ in range(4):
        site.publish()
    policy = "model_version_policy { specific { versions: [1, 2, 4] } }"
    site.write(f'{policy} version_labels {{ key: "eu" value: 1 }}', "/served/elsewhere/ranker")
    site.publish("canary", keep=1)
    assert (site.state(), numbers(site.base)) == (([1, 2, 4, 5], 4, 5), [1, 2, 4, 5])
    assert site.promote().labels == {"eu": 1, "stable": 5, "canary": 5}
    site.publish("stable")
    assert site.state() == ([1, 2, 5, 6], 6, 6)


@pytest.mark.parametrize("fate", ["kept", "gone", "damaged", "damaged record", "repinned"])
def test_retention_heeds_a_config_that_it_was_not_given(site, fate, caplog):
    for label in ("stable", "canary", "canary"):
        site.publish(label)
    if fate == "gone":
        site.config.unlink()
    elif fate == "repinned":
        site.write("model_version_policy { specific { versions: 2 } }")
    elif fate != "kept":
        (site.config if fate == "damaged" else site.base / RECORD_NAME).write_text("{")
    site.publish(keep=1)
    left = {"kept": [1, 3, 4], "gone": [1, 3, 4], "repinned": [2, 4]}
    assert numbers(site.base) == left.get(fate, [1, 2, 3, 4])
    assert ("will not load version 4" if fate in left else "no old one was removed") in caplog.text


def test_the_gate_compares_with_the_stable_version(site):
    site.publish("stable")
    site.publish("canary", factor=3)
    with pytest.raises(MismatchError, match="ranker/1"):
        site.publish(factor=3, **GATE)
    site.publish("canary", **GATE)
    assert versions(site.base).versions[-1].gate["against"] == 1


def test_an_exporters_version_is_promoted_by_number(site):
    site.publish("stable")
    site.publish()
    with pytest.raises(InputError, match=r"would not follow\. Add --model-config"):
        rollback(site.base)
    assert (site.promote(version=2).replaced, site.state()) == (1, ([1, 2], 2, None))


def test_a_config_that_follows_the_newest_is_rolled_back_by_a_copy(site):
    site.write()
    before = site.config.read_text()
    for _ in range(2):
        site.publish(model_config=site.config)
    assert (site.rollback().version, site.config.read_text()) == (str(site.base / "3"), before)


def test_the_past_follows_the_file_to_a_new_checkout(site, tmp_path):
    for label in ("stable", "canary", "stable"):
        site.publish(label)
    site.config = site.options["model_config"] = site.config.rename(tmp_path / "moved")
    assert site.rollback().restored == 1


def test_a_second_model_is_added_only_by_name(site, tmp_path):
    site.publish("stable")
    before = site.config.read_text()
    options = site.options | {"label": "canary", "verify": False}
    for base in (tmp_path / "new", tmp_path / "staging" / "ranker"):
        with pytest.raises(InputError, match="Cannot tell which model"):
            finalizer.publish(site.models[1], base, **options)
    finalizer.publish(site.models[1], tmp_path / "new", model_name="second", **options)
    assert site.config.read_text().startswith(before.removesuffix("}\n"))
    assert versions(tmp_path / "new").versions[0].pinned


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda site: site.promote(), "Version 2 is stable already"),
        (lambda site: site.promote(label="beta"), "no label 'beta'"),
        (lambda site: site.promote(version=1), "older than the stable"),
        (lambda site: site.promote(version=3), "No server could load version 3"),
        (lambda site: site.promote(version=9), "no version 9"),
        (lambda site: site.promote(model_name="rankr"), "no model 'rankr'.*has ranker"),
        (lambda site: site.rollback(2), "stable .* already"),
        (lambda site: site.rollback(3), "No server could load version 3"),
        (lambda site: site.publish("can-ary"), "letters, digits and _"),
        (lambda site: site.publish("canary", model_config=None), "needs TF Serving's model config"),
        (lambda site: site.publish("canary", wait_for="localhost"), "HOST:PORT"),
        (lambda site: site.publish("canary", model_config=f"{site.config}s"), "is served by"),
    ],
)
def test_a_refusal_changes_nothing(site, call, words):
    site.publish("canary")
    site.publish("stable")
    (site.base / "3").mkdir()
    before = site.config.read_text()
    with pytest.raises(InputError, match=words):
        call(site)
    assert (site.config.read_text(), numbers(site.base)) == (before, [1, 2, 3])


def test_a_config_of_other_versions_is_refused(site):
    site.publish()
    site.write("model_version_policy { specific { versions: 70 } }")
    with pytest.raises(InputError, match="has none of them"):
        site.publish("canary")


def test_a_version_that_retention_took_meanwhile_gets_no_label(site, monkeypatch):
    site.publish("stable")
    site.publish()
    monkeypatch.setattr(Replicas, "require_reachable", lambda _: shutil.rmtree(site.base / "2"))
    with pytest.raises(CheckError, match="deleted meanwhile"):
        site.promote(version=2)
    assert site.state() == ([1], 1, None)


def test_an_object_store(site):
    root = f"ram://{uuid.uuid4().hex}"
    site.base, site.config = f"{root}/ranker", f"{root}/models.config"
    site.options["model_config"] = site.config
    for _ in range(3):
        site.publish("canary", keep=1)
    site.promote()
    assert (site.rollback().restored, numbers(site.base)) == (1, [1, 3])
