"""Exports in vLLM's `speculators` library itself, which is also the oracle for DSpark."""

import gguf
import numpy as np
import pytest
import tiny
import torch
from drafters.drafts import DSPARK, TEXT, draft_of, scores_of

from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.checkpoint import DrafterCheckpoint

CONFIGS = {
    "dflash": tiny.drafter_config(),
    "dflash2": tiny.drafter_config(True, {"selector_generator_size": 14}),
    "dspark": tiny.drafter_config(own={"selector_generator_size": 14}, **DSPARK),
}


@torch.no_grad()
def their_scores(path, reference):
    pytest.importorskip("fcntl", reason="the library does not run on Windows")
    from speculators import SpeculatorModel

    drafter = SpeculatorModel.from_pretrained(path, dtype=torch.float32)
    states = reference(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    taps = torch.cat([states[i] for i in drafter.config.aux_hidden_state_layer_ids], dim=-1)
    context = drafter.hidden_norm(drafter.fc(taps))
    block = torch.tensor([TEXT[-1:] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    positions = torch.arange(len(TEXT) - 1 + drafter.block_size)[None]
    x, angles = drafter.embed_tokens(block), drafter.rotary_emb(context, positions)
    for layer in drafter.layers:
        layer.self_attn.config._attn_implementation = "eager"
        mask = torch.zeros(1, 1, drafter.block_size, positions.shape[1])
        x = layer(
            hidden_states=x, target_hidden=context, attention_mask=mask, position_embeddings=angles
        )
    hidden = drafter.norm(x)[:, 1 - drafter.config.sample_from_anchor :]
    scores, previous = drafter.lm_head(hidden), torch.tensor([TEXT[: hidden.shape[1]]])
    if head := getattr(drafter, "markov_head", None):
        scores += head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    if selector := getattr(drafter, "candidate_selector", None):
        query = selector.predecessor_codebook[previous] * selector.hidden_projection(hidden)
        scores += query @ selector.successor_codebook.T
    return scores[0].numpy()


@pytest.mark.parametrize("arch", CONFIGS)
def test_the_library_loads_an_export_and_gives_our_logits(cli, folder, reference, arch, tmp_path):
    source, out = tiny.save_random_drafter(tmp_path / "in", CONFIGS[arch]), tmp_path / "out"
    assert cli("export", source, "--model", folder, "--format=speculators", "--out", out)[0] == 0
    theirs = their_scores(out, reference)
    for backend in ("native", "torch"):
        model = Model.load(folder, Placement(backend, "cpu", 1))
        for path, atol in [(out, 1e-3), (source, 0.05)]:  # Exported codebooks are bfloat16.
            ours = scores_of(draft_of(model, path))
            np.testing.assert_allclose(ours, np.where(np.isnan(ours), np.nan, theirs), atol=atol)
            assert np.isfinite(ours).sum(axis=1).min() >= 16


def test_dspark_exports_in_its_authors_layout_and_to_gguf(cli, model, folder, tmp_path):
    source = tiny.save_random_drafter(tmp_path / "in", CONFIGS["dspark"])
    command = cli("export", source, "--model", folder, "--out", tmp_path / "out")[1]
    command = command.replace('\\"', '"')  # As Windows quotes them.
    assert '"method": "dspark"' in command and '"num_speculative_tokens": 6' in command
    flat = DrafterCheckpoint(tmp_path / "out").fields.values
    assert (flat["target_layer_ids"], flat["markov_rank"]) == ([0, 2], 10)
    scores = [scores_of(draft_of(model, path)) for path in (source, tmp_path / "out")]
    np.testing.assert_allclose(*scores, atol=0.05)

    command = cli("export", source, "--model", folder, "--format=gguf", "--out", tmp_path / "x")[1]
    assert "draft-dspark --spec-draft-n-max 6" in command
    reader = gguf.GGUFReader(tmp_path / "x")
    assert reader.fields["dflash.sample_from_anchor"].contents() is True
    assert {"markov_w1.weight", "markov_w2.weight"} <= {x.name for x in reader.tensors}


def test_a_published_dspark_may_bring_a_small_head_and_a_confidence_head(
    model, reference, tmp_path
):
    config, tokens = tiny.drafter_config(**DSPARK), np.arange(200, 0, -2)
    own = {
        "lm_head.weight": reference.lm_head.weight.detach().numpy()[tokens],
        "d2t": tokens - np.arange(len(tokens)),
        "markov_head.markov_w2.weight": tiny.drafter_weights(config)[
            "markov_head.markov_w2.weight"
        ][tokens],
        "confidence_head.proj.weight": np.zeros((1, 58), np.float32),
    }
    small = scores_of(draft_of(model, tiny.save_random_drafter(tmp_path / "small", config, **own)))
    whole = scores_of(draft_of(model, tiny.save_random_drafter(tmp_path / "whole", config)))
    np.testing.assert_allclose(small[:, tokens], whole[:, tokens], atol=1e-4)
