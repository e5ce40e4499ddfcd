"""Both back ends against the authors' package, and the layouts that checkpoints come in."""

import dataclasses
import json
import logging
from pathlib import Path

import dflash.model as authors
import gguf
import numpy as np
import pytest
import tiny
import torch

from blockdraft import LLM, BlockdraftError
from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.catalog import published_drafter
from blockdraft.drafters.checkpoint import DrafterCheckpoint, save_drafter
from blockdraft.drafters.spellings import standardised
from blockdraft.engine.loop import Engine
from blockdraft.engine.request import Request
from blockdraft.formats.fields import Fields

PUBLISHED = [
    pytest.param(p, id=p.stem) for p in sorted(Path(__file__).parent.glob("configs/*.json"))
]
TEXT = tiny.tokens(41)
MIXED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 4,
}
NEW_ROTARY = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 77,
}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 1.5}
DSPARK = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 10}
CONFIGS = {
    "older spelling": tiny.drafter_config(),
    "newer spelling": tiny.drafter_config(own={"block_size": 16}, rope_parameters=NEW_ROTARY),
    "causal sliding layer": tiny.drafter_config(**MIXED),
    "bidirectional sliding layer": tiny.drafter_config(**MIXED, is_causal=False),
    "causal": tiny.drafter_config(is_causal=True, attention_bias=True),
    "last layer tapped": tiny.drafter_config(own={"target_layer_ids": [3, 1]}),
    "scaled and capped": tiny.drafter_config(own=SCALED),
    "dflash2": tiny.drafter_config(True),
    "dflash2 with everything": tiny.drafter_config(True, SCALED | {"conv_kernel_size": 3}, **MIXED),
}


def draft_of(model, path, paper=True, depth=None, text=TEXT):
    """The draft after `text`, whose features arrive in two parts."""
    drafter = model.drafter(DrafterCheckpoint(path), paper=paper)
    _, features = tiny.feed(model.target, model.target.new_cache(0), text[:-1], drafter.taps)
    context = drafter.new_context()
    drafter.extend(context, [features[:20], features[20:33]])
    drafter.draft([context], [text[:34]])
    drafter.extend(context, [features[33:]])
    return drafter.draft([context], [text], depth)[0]


def scores_of(draft, vocab_size=tiny.VOCAB):
    """[depth, vocabulary], NaN for the tokens that are not candidates."""
    scores = np.full((draft.depth, vocab_size), np.nan)
    for index, row in enumerate(scores):
        tokens, logits = draft.candidates(TEXT[: index + 1])
        row[tokens] = logits
    return scores


def authors_model(path):
    name = json.loads((path / "config.json").read_text())["architectures"][0]
    return getattr(authors, name).from_pretrained(path, dtype=torch.float32).eval()


@torch.no_grad()
def authors_scores(path, reference):
    drafter = authors_model(path)
    states = reference(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([TEXT[-1:] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    scale = drafter.config.dflash_config.get("input_embedding_scale", 1)
    hidden = drafter(
        position_ids=torch.arange(len(TEXT) - 1 + drafter.block_size)[None],
        noise_embedding=reference.get_input_embeddings().weight[block] * scale,
        target_hidden=authors.extract_context_feature(states, drafter.target_layer_ids),
    )[0, 1:]
    scores = drafter.compute_logits(hidden, reference.get_output_embeddings())
    selector = getattr(drafter, "candidate_selector", None)
    hidden_ones = scores < scores.topk(selector.top_k if selector else 32).values[:, -1:]
    if selector:
        previous = selector.predecessor_codebook.weight[TEXT[: len(hidden)]]
        scores += (
            previous * selector.hidden_projection(hidden) @ selector.successor_codebook.weight.T
        )
    return scores.masked_fill(hidden_ones, torch.nan).numpy()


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


def test_auto_takes_the_published_drafter(reference, drafter_folder, monkeypatch, caplog, tmp_path):
    asked = []
    monkeypatch.setattr(
        "blockdraft.drafters.checkpoint.locate",
        lambda name, **_: asked.append(name) or drafter_folder,
    )
    monkeypatch.setattr("blockdraft.drafters.catalog.bundled_drafter", lambda identity: None)
    qwen = Model.load(tiny.save(reference, tmp_path / "Qwen3-4B"), Placement(threads=1))
    with caplog.at_level(logging.INFO):
        assert qwen.proposer("auto").drafter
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


def test_auto_falls_back_to_lookup_with_a_hint(model, caplog):
    with caplog.at_level(logging.INFO):
        assert model.proposer("auto").drafter is None
    assert "blockdraft train" in caplog.text
