import pytest

from finalizer.serving.embedded.flags import parse_flags
from finalizer.serving.embedded.manager import serving
from tests.serving.models import BUILDERS


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(name) is version 1 of that model, built once, in a base path of its own."""
    root = tmp_path_factory.mktemp("serving-models")

    def folder(name):
        if not (root / name).exists():
            BUILDERS[name](root / name / "1")
        return root / name / "1"

    return folder


@pytest.fixture(scope="session")
def address(model, tmp_path_factory):
    """An embedded server with the models `module`, `identities` and `examples`."""
    config = tmp_path_factory.mktemp("config") / "models.config"
    entries = [
        f'config {{ name: "{name}" base_path: "{model(name).parent}" model_platform: "tensorflow"'
        ' version_labels { key: "stable" value: 1 } }'
        for name in ("module", "identities", "examples")
    ]
    config.write_text(f"model_config_list {{ {' '.join(entries)} }}")
    flags = [f"--model_config_file={config}", "--allow_version_labels_for_unavailable_models"]
    with serving(parse_flags(["--port=0", *flags])) as address:
        yield address
