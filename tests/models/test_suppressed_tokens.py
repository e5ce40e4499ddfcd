"""The tokens that a model's files forbid."""

import pytest
import tiny
from ggufs import save_gguf

from blockdraft import BlockdraftError
from blockdraft.api.loading import Model, Placement


@pytest.fixture(params=["folder", "gguf"])
def forbidding(request, reference, tmp_path):
    def save(tokens):
        if request.param == "gguf":
            metadata = {"tokenizer.ggml.suppress_tokens": tokens}
            return save_gguf(tmp_path / "m.gguf", reference, metadata=metadata)
        tiny.save(reference, tmp_path)
        tiny.edit_json(tmp_path / "generation_config.json", suppress_tokens=tokens)
        return tmp_path

    return save


def test_they_are_read_as_far_as_the_vocabulary_goes(forbidding):
    assert tiny.native(forbidding([3, 70, tiny.VOCAB])).identity.suppressed_tokens == {3, 70}


def test_pytorch_reads_them_too(reference, tmp_path):
    tiny.edit_json(tiny.save(reference, tmp_path) / "generation_config.json", suppress_tokens=[3])
    assert Model.load(tmp_path, Placement("torch")).target.identity.suppressed_tokens == {3}


def test_a_list_of_other_things_is_refused(forbidding):
    with pytest.raises(BlockdraftError, match=r"suppress_tokens .* whole numbers"):
        tiny.native(forbidding(["<audio>"]))
