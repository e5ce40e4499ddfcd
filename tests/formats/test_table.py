"""A model whose file changes while it runs answers as before, or says why it cannot."""

import os

import numpy as np
import psutil
import pytest
import tiny
from ggufs import save_gguf
from variants import VARIANTS, made_from

from blockdraft import LLM
from blockdraft.drafters.config import OWN_EMBEDDING
from blockdraft.formats.safetensors import WEIGHTS, Tensors, save_tensors
from blockdraft.formats.table import Table
from blockdraft.formats.weights import Weight


@pytest.mark.parametrize("part", [slice(None), slice(3, None, 2)])
def test_a_table_has_its_weights_rows(tmp_path, part):
    matrix, rows = np.arange(60, dtype=np.float32).reshape(12, 5), np.array([4, 0, 4])
    save_tensors(tmp_path / WEIGHTS, {"before": np.ones(3, np.float32), "matrix": matrix})
    for weight in (Tensors(tmp_path).weight("matrix"), Weight.of(matrix)):
        table = Table(weight[part])
        assert len(table) == len(matrix[part])
        np.testing.assert_array_equal(table[rows].values(), matrix[part][rows])
        with pytest.raises(IndexError):
            table[np.array([len(table)])]


@pytest.fixture(params=["gguf", "folder", "second embedding"])
def running(request, reference, tmp_path):
    """A function that answers with a model and its drafter, and the file of the model's weights."""
    drafter = "lookup"
    if request.param == "gguf":
        model = file = save_gguf(tmp_path / "m.gguf", reference)
    else:
        made = reference if request.param == "folder" else made_from(VARIANTS["gemma 4"])
        file = (model := tiny.save(made, tmp_path / "m")) / WEIGHTS
    if request.param != "second embedding":
        drafter = tiny.save_random_drafter(tmp_path / "drafter", tiny.drafter_config())
    os.utime(file, (0, 0))  # The clock of a file system may tick slowly.
    llm = LLM(model, drafter, threads=1)
    return lambda: llm.generate("Why?", max_tokens=8).token_ids, file


@pytest.mark.skipif("sys.platform == 'win32'", reason="an open file cannot be replaced")
def test_another_file_may_take_the_name(running, tmp_path):
    answer, file = running
    expected = answer()
    (tmp_path / "other").write_bytes(b"Other")
    (tmp_path / "other").replace(file)
    assert answer() == expected
    assert not any(str(tmp_path) in x.path for x in psutil.Process().memory_maps())


@pytest.mark.parametrize("share", [0, 1])
def test_writing_over_the_file_is_an_error(running, share):
    answer, file = running
    file.write_bytes(bytes(share * file.stat().st_size))
    with pytest.raises(OSError, match="overwritten while in use"):
        answer()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_no_file_of_a_model_or_its_drafter_stays_mapped(reference, backend, tmp_path):
    config = tiny.drafter_config(True)
    drafter = tiny.save_random_drafter(tmp_path / "drafter", config)
    embedding = np.ones((tiny.VOCAB, config["hidden_size"]), np.float32)
    save_tensors(drafter / WEIGHTS, tiny.drafter_weights(config) | {OWN_EMBEDDING: embedding})
    llm = LLM(tiny.save(reference, tmp_path / "model"), drafter, backend=backend, threads=1)
    llm.generate("Why?", max_tokens=4)
    assert not [x.path for x in psutil.Process().memory_maps() if str(tmp_path) in x.path]
