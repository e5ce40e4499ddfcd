"""Both back ends against the authors' package, and the checkpoints that they load or refuse."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from drafters.drafts import (
    CONFIGS,
    DSPARK,
    TEXT,
    authors_model,
    authors_scores,
    draft_of,
    scores_of,
)

from blockdraft import BlockdraftError
from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.checkpoint import DrafterCheckpoint, save_drafter
from blockdraft.drafters.spellings import standardised
from blockdraft.engine.loop import Engine
from blockdraft.engine.request import Request
from blockdraft.formats.fields import Fields

PUBLISHED = [
    pytest.param(p, id=p.stem) for p in sorted(Path(__file__).parent.glob("configs/*.json"))
]


@pytest.mark.parametrize("name", CONFIGS)
def test_draft_logits_match_the_authors_package(loaded, reference, name, tmp_path):
    path = tiny.save_random_drafter(tmp_path, CONFIGS[name])
    np.testing.assert_allclose(
        scores_of(draft_of(loaded, path)), authors_scores(path, reference), atol=1e-3
    )


@pytest.mark.parametrize("second", [False, True])
def test_paper_mode_verifies_the_chains_that_the_authors_package_does(
    loaded, reference, second, tmp_path
):
    path, theirs = tiny.save_random_drafter(tmp_path, tiny.drafter_config(second)), []
    with reference.register_forward_pre_hook(
        lambda _, inputs: theirs.append(inputs[0][0].tolist())
    ):
        text = authors_model(path).spec_generate(reference, torch.tensor([TEXT]), 30, None)

    proposer = loaded.proposer(path, paper=True)
    propose, ours = proposer.propose, []
    proposer.propose = lambda *arguments: ours.extend(propose(*arguments)) or ours[-1:]
    assert tiny.run(loaded.target, proposer, Request(TEXT, 30)).tokens == text[0].tolist()
    assert [tree.tokens for tree in ours[:15]] == theirs[1:16]


def test_drafting_in_a_batch_equals_drafting_alone(loaded, drafter_folder):
    def second_trees(prompts):
        engine = Engine(loaded.target, loaded.proposer(drafter_folder, paper=True))
        jobs = [engine.submit(Request(prompt, 20)) for prompt in prompts]
        engine.step()
        return [tree.tokens for tree in engine.proposer.propose(jobs, 192)]

    prompts = [tiny.tokens(length, length) for length in (60, 3, 17)]
    assert second_trees(prompts) == [second_trees([prompt])[0] for prompt in prompts]


def test_a_trimmed_vocabulary_applies_except_in_paper_mode(loaded, unquantised, tmp_path):
    config = tiny.drafter_config()
    path = tiny.save_random_drafter(tmp_path, config, {"draft_vocabulary": list(range(0, 261, 3))})
    trimmed, whole = (scores_of(draft_of(loaded, path, paper)) for paper in (False, True))
    assert np.isnan(trimmed[:, 1::3]).all() and not np.isnan(whole[:, 1::3]).all()
    both = ~np.isnan(whole + trimmed)
    assert both.any()
    np.testing.assert_allclose(trimmed[both], whole[both], atol=1e-5)


SPECULATORS = {
    "architectures": ["DFlashSpeculator"],
    "speculators_model_type": "dflash",
    "aux_hidden_state_layer_ids": [1, 3],
    "block_size": 6,
    "mask_token_id": tiny.MASK,
    "draft_vocab_size": 100,
    "transformer_layer_config": {
        key: value
        for key, value in tiny.drafter_config(model_type="llama").items()
        if key not in ("architectures", "block_size", "dflash_config", "num_target_layers")
    },
}


def test_the_speculators_layout_with_its_offsets_and_own_tables(
    loaded, unquantised, reference, tmp_path
):
    config = tiny.drafter_config()
    tokens = np.sort(np.random.default_rng(0).permutation(tiny.VOCAB)[:100])
    # Doubled tables show that the drafter's own are used: the head doubles its logits.
    tensors = tiny.drafter_weights(config) | {
        "lm_head.weight": 2 * reference.lm_head.weight.detach().numpy()[tokens],
        "embed_tokens.weight": 2 * reference.model.embed_tokens.weight.detach().numpy(),
        "d2t": tokens - np.arange(100),
        "t2d": np.isin(np.arange(tiny.VOCAB), tokens),
    }
    save_drafter(tmp_path / "theirs", SPECULATORS, tensors, {})
    twin = tiny.drafter_config(own={"input_embedding_scale": 2, "output_multiplier": 2})
    twin = tiny.save_random_drafter(tmp_path / "twin", twin, {"draft_vocabulary": tokens.tolist()})
    np.testing.assert_allclose(
        scores_of(draft_of(loaded, tmp_path / "theirs")),
        scores_of(draft_of(loaded, twin, paper=False)),
        atol=1e-4,
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_drafts_at_a_small_scale(name, tmp_path):
    config = json.loads(name.read_text())
    config |= {key: tiny.SHAPE[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config["dflash_config"]["mask_token_id"] = tiny.MASK
    if "attention_sink_bias" in config["dflash_config"]:
        with pytest.raises(BlockdraftError, match="attention_sink_bias"):
            standardised(Fields(config, name))
        return
    path = tiny.save_random_drafter(tmp_path / "drafter", config)
    made = tiny.model(num_hidden_layers=config["num_target_layers"], initializer_range=0.05)
    tiny.save(made, tmp_path / "model")
    for backend in ("native", "torch"):
        draft = draft_of(Model.load(tmp_path / "model", Placement(backend, "cpu", 1)), path)
        np.testing.assert_allclose(scores_of(draft), authors_scores(path, made), atol=5e-3)


ZEROS = np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("changes", "tensors", "cause"),
    [
        ({}, {"markov_head.markov_w1.weight": ZEROS}, "markov_head.markov_w1"),
        ({}, {"hidden_norm.weight": None}, "lacks the tensor hidden_norm.weight"),
        ({}, {"norm.weight": ZEROS}, "norm.weight .* has shape"),
        ({"architectures": ["Eagle3DraftModel"]}, {}, "Eagle3DraftModel"),
        ({"attention_sink_bias": True}, {}, "attention_sink_bias"),
        ({"rope_is_neox_style": "no"}, {}, "rope_is_neox_style"),
        ({"projector_type": "domino"}, {}, "projector_type"),
        ({"markov_rank": 8}, {}, "markov_rank"),
        (DSPARK | {"markov_head_type": "rnn"}, {}, "rnn"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"rope_theta": ...}, {}, "rope_theta .* is missing"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, {}, "mask_token_id"),
        ({"dflash_config": {"target_layer_ids": [0, 4], "mask_token_id": 1}}, {}, "layer count"),
        ({"num_target_layers": 36}, {}, "layer count 36"),
        ({"vocab_size": 151936}, {}, "vocabulary size 151936"),
    ],
)
def test_a_faulty_checkpoint_is_refused_by_name(model, changes, tensors, cause, tmp_path):
    tiny.save_random_drafter(tmp_path, tiny.drafter_config(), **tensors)
    tiny.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(BlockdraftError, match=cause):
        model.proposer(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    tiny.save_random_drafter(tmp_path, tiny.drafter_config(), {"format_version": 2})
    with pytest.raises(BlockdraftError, match="upgrade"):
        DrafterCheckpoint(tmp_path)


@pytest.mark.parametrize("vocab_size", [260, 384])
def test_a_differently_padded_vocabulary_still_drafts(loaded, vocab_size, tmp_path):
    tiny.save_random_drafter(tmp_path, tiny.drafter_config(True, vocab_size=vocab_size))
    request = Request(TEXT, 12)
    job = tiny.run(loaded.target, loaded.proposer(tmp_path, paper=True), request)
    assert job.guesses and job.tokens == tiny.run(loaded.target, None, request).tokens


@pytest.mark.parametrize("kind", ["scaled embedding", "quantised head"])
def test_borrowed_layers_draft_like_their_reference(kind, tmp_path):
    class Int8Head(torch.nn.Module):
        def __init__(self, head):
            super().__init__()
            self.weight = torch.nn.Buffer((head.weight * 100).round().to(torch.int8))

        def forward(self, x):
            return x @ self.weight.T.float() / 100

    made = tiny.model("gemma" if kind == "scaled embedding" else "llama")
    if kind == "quantised head":
        made.lm_head = Int8Head(made.lm_head)
    path = tiny.save_random_drafter(tmp_path, tiny.drafter_config(True))
    scores = scores_of(draft_of(Model.load(made, Placement(), tiny.tokenizer()), path))
    np.testing.assert_allclose(scores, authors_scores(path, made), atol=1e-3)


def test_a_float16_target_gets_a_drafter_that_cannot_overflow(tmp_path):
    config = tiny.drafter_config()
    tiny.save_random_drafter(
        tmp_path, config, **{"fc.weight": 1e5 * tiny.drafter_weights(config)["fc.weight"]}
    )
    draft = draft_of(Model.load(tiny.model().half(), Placement(), tiny.tokenizer()), tmp_path)
    assert np.isfinite(draft.candidates([0])[1]).all()


@pytest.mark.parametrize("difference", ["fingerprint", "template", None])
def test_another_fine_tune_or_template_gets_a_warning(loaded, model, caplog, difference, tmp_path):
    recorded = {
        "fingerprint": model.target.identity.fingerprint,
        "template": model.tokenizer.template_digest,
    }
    side = {
        "target": recorded | ({difference: "other"} if difference else {}),
        "validation": {"tau": 2.5},
    }
    with caplog.at_level(logging.WARNING):
        loaded.proposer(tiny.save_random_drafter(tmp_path, tiny.drafter_config(), side))
    assert ("2.5 tokens per pass" in caplog.text) == bool(difference)
