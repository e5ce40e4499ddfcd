"""Which drafter a model gets, and what it is told about it."""

import dataclasses
import logging

import pytest
import tiny

from blockdraft import LLM
from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.catalog import published_drafter


def test_auto_takes_the_published_drafter(reference, drafter_folder, monkeypatch, caplog, tmp_path):
    asked = []
    monkeypatch.setattr(
        "blockdraft.drafters.checkpoint.locate",
        lambda name, **_: asked.append(name) or drafter_folder,
    )
    monkeypatch.setattr("blockdraft.formats.hub.download_size", lambda *_: None)
    monkeypatch.setattr("blockdraft.drafters.catalog.bundled_drafter", lambda identity: None)
    qwen = Model.load(tiny.save(reference, tmp_path / "Qwen3-4B"), Placement(threads=1))
    with caplog.at_level(logging.INFO):
        assert qwen.proposer("auto").sources[-1].name == "drafter"
    assert asked == ["z-lab/Qwen3-4B-DFlash-b16"] and asked[0] in caplog.text
    assert "--no-thinking" not in caplog.text  # This template does not think unless told to.


QWEN3_4B = {"hidden_size": 2560, "layers": 36, "vocab_size": 151936, "max_positions": 40960}


@pytest.mark.parametrize(
    ("facts", "repo"),
    [
        ({"name": "Qwen/Qwen3-4B-Base"}, None),
        ({"name": "mine", **QWEN3_4B}, "Qwen3-4B-DFlash-b16"),
        ({"name": "mine", **QWEN3_4B, "max_positions": 32768}, None),
        ({"name": "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL"}, "Qwen3-8B-DFlash-b16"),
        ({"name": "a/Qwen3-8B.Q8_0-00001-of-00002.gguf"}, "Qwen3-8B-DFlash-b16"),
        ({"name": "Qwen/Qwen3-14B-GGUF:Q4_K_M"}, "deepseek-ai/dspark_qwen3_14b_block7"),
        ({"name": "LFM2.5-2.6B-Q4_0.gguf"}, "LiquidAI/LFM2.5-2.6B-DSpark"),
        ({"name": "sha256-1", "aliases": ("Meta Llama 3.1 8B Instruct",)}, "DFlash-UltraChat"),
    ],
)
def test_a_published_drafter_is_found_under_any_name(target, facts, repo):
    found = published_drafter(dataclasses.replace(target.identity, **facts))
    assert found.repo.endswith(repo) if repo else found is None


def test_a_models_name_never_changes_thinking(
    reference, drafter_folder, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr("blockdraft.drafters.checkpoint.locate", lambda name, **_: drafter_folder)
    folder = tiny.save(reference, tmp_path / "Qwen3-4B")
    thinks = tiny.TEMPLATE.replace("if enable_thinking", "if enable_thinking | default(true)")
    tiny.tokenizer(thinks).save_pretrained(folder)
    with caplog.at_level(logging.INFO):
        llm = LLM(folder, "z-lab/Qwen3-4B-DFlash-b16", threads=1)
    assert "--no-thinking" in caplog.text
    default, on, off = (llm.generate("Hi", max_tokens=1, thinking=x) for x in (None, True, False))
    assert default.prompt_tokens == on.prompt_tokens > off.prompt_tokens


def test_a_model_too_small_for_a_draft_model_gets_lookup(model, caplog):
    with caplog.at_level(logging.INFO):
        assert model.proposer("auto").sources[-1].name == "lookup"
    assert caplog.messages == ["drafting with lookup alone"]
