"""Editing one entry of a model config file leaves every other byte as it was."""

import dataclasses
import os

import pytest

from finalizer import InputError
from finalizer.storage.versioning.model_config import ModelConfig, ServedModel

pytestmark = pytest.mark.quick

OTHER = """config { name: "other" base_path: "/m/{#}" version_labels { key: 'canary' value: 9 } }"""
FORMS = {
    "one line": 'model_config_list { OTHER config { name: "m" base_path: "/m" } }',
    "colons and commas": """model_config_list: { config: { name: "m", base_path: "/m",
        model_version_policy: { latest: { num_versions: 2 } }, }, OTHER; }""",
    "angle brackets": """model_config_list < config < name: 'm' model_version_policy < all <> >
        version_labels < key: "stable" value: 1 > > OTHER >""",
    "lists": """model_config_list { OTHER config: [{ name: "first" }, { name: "m"
        version_labels: [{ key: "stable" value: 1 }, { key: "canary" value: 1 }]
        model_version_policy { specific { versions: [1, 2] } } }] }""",
    "comments that look like fields": """# config { name: "m" }
        model_config_list { OTHER config { name: "m" # version_labels { "
        base_path: "version_labels \\" {" # }
        } }""",
    "a new entry": "model_config_list { OTHER }",
}


def relabel(path, **labels):
    config = ModelConfig(str(path))
    old = config.models.get("m", ServedModel("m", '/mod"els/\u00e9'))
    new = dataclasses.replace(old, pinned=frozenset(labels.values()), labels=labels, latest=1)
    config.write(new)
    return new


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_of_the_text_format(form, tmp_path):
    (path := tmp_path / "models.config").write_text(form.replace("OTHER", OTHER))
    for labels in ({"stable": 1, "canary": 3}, {"stable": 3, "canary": 4}):
        assert relabel(path, **labels) == ModelConfig(str(path)).models["m"]
        assert OTHER in path.read_text()


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_the_fields_that_change_are_rewritten(ending, tmp_path):
    def text(versions, more=""):
        return f"""# Ours.
model_config_list {{
  config {{
    name: "m"
    model_version_policy {{ specific {{ {versions} }} }}  # Pinned.
    version_labels: {{key: 'stable', value: 1}}
{more}  }}
}}
""".replace("\n", ending).encode()

    (path := tmp_path / "models.config").write_bytes(text("versions: 1"))
    relabel(path, stable=1, canary=2)
    canary = '    version_labels { key: "canary" value: 2 }\n'
    assert path.read_bytes() == text("versions: 1 versions: 2", canary)


def test_the_file_is_replaced_behind_its_link_and_keeps_its_mode(tmp_path):
    (real := tmp_path / "real").write_text("# Nothing yet.")
    real.chmod(0o604)
    (link := tmp_path / "link").symlink_to(real)
    with open(real) as reader:
        relabel(link, stable=1)
        assert reader.read() == "# Nothing yet."
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o604
    assert ModelConfig(str(real)).models["m"].labels == {"stable": 1}
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"max_batch_size { value: 8 }", "not a valid model config"),
        (b"model_config_list { config {", "not a valid model config"),
        (b'model_config_list { config { name: "m" } config { name: "m" } }', "twice"),
        (b"custom_model_config {}", "need a model_config_list"),
        ("model_config_list {}".encode("utf-16"), "not UTF-8"),
        (b"#" * (5 << 20), "over 4.0 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_file_is_refused(content, words, tmp_path):
    (path := tmp_path / "models.config").write_bytes(content)
    with pytest.raises(InputError, match=words):
        ModelConfig(str(path))
