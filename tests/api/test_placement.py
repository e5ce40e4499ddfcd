"""Which back end `auto` takes."""

import subprocess
import sys

import pytest
import tiny
from ggufs import save_gguf

from blockdraft.api import loading
from blockdraft.api.loading import Model, Placement


@pytest.mark.skipif(sys.platform == "win32", reason="cannot pass for a Mac")
def test_apple_silicon_takes_the_native_back_end_without_importing_pytorch(folder):
    script = (
        "import platform, sys; from blockdraft.api import loading; import psutil; "
        "sys.platform, platform.machine, loading.has_gpu_driver = 'darwin', lambda: 'arm64', bool; "
        "print(loading.Model.load(sys.argv[1], loading.Placement(threads=1)).target.backend, "
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder]) == b"native False\n"


@pytest.mark.parametrize(
    ("accelerator", "kind", "chosen"),
    [
        ("cuda", "folder", "cuda"),
        ("cuda", "gguf", "native"),
        ("mps", "folder", "native"),
        ("mps", "unsupported", "mps"),
    ],
)
def test_a_gpu_is_taken_only_where_it_should_be(
    reference, accelerator, kind, chosen, tmp_path, monkeypatch
):
    def load_model(name, folder, device):
        raise LookupError(device)

    path = (
        save_gguf(tmp_path / "m", reference) if kind == "gguf" else tiny.save(reference, tmp_path)
    )
    if kind == "unsupported":
        tiny.edit_json(path / "config.json", hidden_act="relu")
    monkeypatch.setattr(loading, "has_gpu_driver", lambda: True)
    monkeypatch.setattr("blockdraft.backends.pytorch.loading.accelerator", lambda: accelerator)
    monkeypatch.setattr("blockdraft.backends.pytorch.loading.checked_device", str)
    monkeypatch.setattr("blockdraft.backends.pytorch.loading.load_model", load_model)
    if chosen == "native":
        assert Model.load(path, Placement(threads=1)).target.backend == "native"
    else:
        with pytest.raises(LookupError, match=chosen):
            Model.load(path, Placement(threads=1))
