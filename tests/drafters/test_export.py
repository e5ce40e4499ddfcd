"""`blockdraft export`, in each format."""

import json

import gguf
import numpy as np
import pytest
import tiny
from drafters.drafts import CONFIGS, MIXED, authors_scores, draft_of, scores_of

from blockdraft.api.loading import Model


@pytest.mark.parametrize("layout", ["zlab", "speculators"])
def test_export_then_import_keeps_the_draft_logits(cli, model, folder, reference, layout, tmp_path):
    config = tiny.drafter_config(True, {"selector_generator_size": 14}, **MIXED, is_causal=False)
    source, out = tiny.save_random_drafter(tmp_path / "compact", config), tmp_path / "out"
    status, command, _ = cli("export", source, "--model", folder, "--format", layout, "--out", out)
    assert status == 0 and command.startswith("vllm serve")
    exported = scores_of(draft_of(model, out))
    np.testing.assert_allclose(exported, scores_of(draft_of(model, source)), atol=0.05)  # bfloat16
    if layout == "zlab":
        np.testing.assert_allclose(exported, authors_scores(out, reference), atol=1e-3)


def test_export_does_not_load_the_model(cli, folder, drafter_folder, monkeypatch, tmp_path):
    monkeypatch.delattr(Model, "load")
    assert cli("export", drafter_folder, "--model", folder, "--out", tmp_path / "out")[0] == 0


def test_a_speculators_export_tells_vllm_that_full_attention_is_not_causal(
    cli, folder, drafter_folder, tmp_path
):
    cli("export", drafter_folder, "--model", folder, "--format=speculators", "--out", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["sliding_window_non_causal"] is True


def test_a_gguf_export_holds_what_llama_cpp_reads(cli, folder, tmp_path):
    config = tiny.drafter_config(True, **MIXED, is_causal=False)
    source, out = tiny.save_random_drafter(tmp_path / "in", config), tmp_path / "out.gguf"
    status, command, notes = cli("export", source, "--model", folder, "--format=gguf", "--out", out)
    assert status == 0 and "draft-dflash2 --spec-draft-n-max 5" in command
    assert "selector_top_k of 6" in notes

    reader, weights = gguf.GGUFReader(out), tiny.drafter_weights(config)
    settings = {key: field.contents() for key, field in reader.fields.items()}
    assert settings["dflash.target_layers"] == [1, 3]
    assert settings["dflash.attention.sliding_window_pattern"] == [True, False]
    assert settings["dflash.rope.freq_base"] == 1000
    assert settings["tokenizer.ggml.mask_token_id"] == tiny.MASK
    assert len(settings["tokenizer.ggml.tokens"]) == tiny.VOCAB
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors}
    assert len(stored) == len(weights)
    for theirs, ours in [
        ("enc.output_norm.weight", "hidden_norm.weight"),
        ("blk.1.attn_q.weight", "layers.1.self_attn.q_proj.weight"),
        ("blk.0.ffn_conv_base", "layers.0.mlp_conv.base_kernel"),
        ("selector_predecessor.weight", "candidate_selector.predecessor_codebook"),
    ]:
        np.testing.assert_allclose(stored[theirs], weights[ours], rtol=2**-8)

    source = tiny.save_random_drafter(tmp_path / "biased", CONFIGS["causal"])
    notes = cli("export", source, "--model", folder, "--format=gguf", "--out", tmp_path / "x")[2]
    assert "cannot express attention_bias" in notes


def test_export_names_what_is_wrong_with_its_paths(cli, folder, tmp_path, monkeypatch):
    side = {"target": {"name": "./elsewhere"}}
    source = tiny.save_random_drafter(tmp_path / "in", tiny.drafter_config(), side)
    (empty := tmp_path / "empty").mkdir()
    assert "give --model" in cli("export", source, "--out", empty)[2]
    assert "a new --out" in cli("export", source, "--format=gguf", "--out", empty)[2]
    monkeypatch.chdir(empty)
    assert "a new --out" in cli("export", source, "--model", folder, "--out", ".")[2]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("scaled and capped", "input_embedding_scale"), ("causal sliding layer", "layers together")],
)
def test_export_refuses_what_a_format_cannot_express(cli, folder, name, cause, tmp_path):
    source, out = tiny.save_random_drafter(tmp_path / "in", CONFIGS[name]), tmp_path / "out"
    status, _, error = cli(
        "export", source, "--model", folder, "--format", "speculators", "--out", out
    )
    assert status == 1 and cause in error
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
