"""Every layout and setting of a published drafter, against code that is not ours.

LLAMA_CPP_SOURCE, a checkout of llama.cpp, adds its converter's files.
"""

import json
import logging
import os
import subprocess
import sys

import dflash.model as authors
import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from drafters.drafts import (
    CONFIGS,
    DSPARK,
    MIXED,
    NEW_ROTARY,
    SCALED,
    TEXT,
    authors_scores,
    draft_of,
    drafter_of,
    scores_of,
)
from drafters.test_speculators_package import their_scores
from oracles import Oracle
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.qwen3 import modeling_qwen3 as qwen

from blockdraft import BlockdraftError
from blockdraft.api.loading import Model, Placement
from blockdraft.backends.native import packing
from blockdraft.drafters import speculators
from blockdraft.drafters.checkpoint import DrafterCheckpoint, save_drafter
from blockdraft.drafters.trial import ScaleTrial
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.request import Request

BASE = tiny.drafter_config()
DECODER = {k: v for k, v in BASE.items() if k not in ("auto_map", "dflash_config")}
DECODER["rms_norm_eps"] = 1e-6
TAPS = BASE["dflash_config"]
MARKOV = {"markov_rank": 10, "markov_head_type": "vanilla", "enable_confidence_head": True}
MARKOV |= {"confidence_head_with_markov": True}
DSPARK_WEIGHTS = tiny.drafter_weights(tiny.drafter_config(**DSPARK)) | {
    "confidence_head.proj.weight": np.ones((1, 58), np.float32),
    "confidence_head.proj.bias": np.ones(1, np.float32),
}
# DeepSpec copies the target's config, with settings that its layers do not use.
DEEPSPEC = DECODER | TAPS | MARKOV | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
DSPARK_LAYOUTS = {
    "DeepSpec": DEEPSPEC,
    "DeepSpec for Qwen3.5": DEEPSPEC | {"model_type": "qwen3_5_text", "partial_rotary_factor": 0.4},
    "SpecForge": DECODER
    | {"architectures": ["DSparkDraftModel"]}
    | {"dflash_config": TAPS | MARKOV | {"projector_type": "dspark", "confidence_head_alpha": 1}},
    "Liquid": {k: v for k, v in DECODER.items() if k != "num_target_layers"}
    | MARKOV
    | {"architectures": ["Lfm2DSparkDraftModel"], "dflash_config": TAPS | {"num_target_layers": 4}},
}


def tables_of(reference):
    tables = {"lm_head": reference.lm_head, "embed_tokens": reference.model.embed_tokens}
    return {f"{name}.weight": x.weight.detach().numpy() for name, x in tables.items()}


def in_the_library(folder, from_anchor=True, **changes):
    config = DECODER | DSPARK
    config["dflash_config"] = TAPS | MARKOV | {"block_size": 6, "sample_from_anchor": from_anchor}
    return speculators.from_authors(config, str(folder), causal=False) | changes


def saved(path, config, tensors):
    save_drafter(path, config, tensors, {})
    return path


def assert_agree(ours, theirs, atol=1e-3):
    assert np.isfinite(ours).sum(axis=1).min() >= 16
    np.testing.assert_allclose(ours, np.where(np.isnan(ours), np.nan, theirs), atol=atol)


@pytest.fixture(scope="module")
def library_scores(folder, reference, tmp_path_factory):
    """Of DSPARK_WEIGHTS, by whether the anchor's row guesses."""

    def scores(from_anchor):
        path = tmp_path_factory.mktemp("library")
        return their_scores(
            saved(path, in_the_library(folder, from_anchor), DSPARK_WEIGHTS), reference
        )

    return {from_anchor: scores(from_anchor) for from_anchor in (False, True)}


@pytest.mark.parametrize("layout", DSPARK_LAYOUTS)
def test_dspark_in_each_layout(loaded, reference, library_scores, layout, caplog, tmp_path):
    path = saved(tmp_path, DSPARK_LAYOUTS[layout], DSPARK_WEIGHTS | tables_of(reference))
    assert_agree(scores_of(draft_of(loaded, path)), library_scores[True])
    assert not caplog.text


def test_each_way_of_saying_that_the_anchor_does_not_guess(model, folder, library_scores, tmp_path):
    for config in (
        DEEPSPEC | {"sample_from_anchor": False},
        DEEPSPEC | {"dspark_bonus_anchor": True},
        DEEPSPEC | {"dflash_config": {"shift_label": False}},
        in_the_library(folder, False, sample_from_anchor=None),  # Only its count of guesses tells.
    ):
        path = saved(tmp_path, config, DSPARK_WEIGHTS)
        assert_agree(scores_of(draft_of(model, path)), library_scores[False])


def rotate_neighbours(q, k, cos, sin, *_, **__):
    def turned(x):
        turns = torch.complex(cos, sin)[0, -x.shape[-2] :, : x.shape[-1] // 2]
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2)

    return turned(q), turned(k)


def offset_norm(self, x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + self.weight, self.variance_epsilon)


@pytest.mark.parametrize(
    ("own", "changes", "meaning"),
    [
        ({"causal": True}, {}, {"is_causal": True}),
        ({"causal": False}, MIXED, {"is_causal": False}),
        ({}, {"dflash_query_causal": True}, {"is_causal": True}),
        ({}, {"rope_is_neox_style": False, "attention_bias": True}, "neighbours"),
        ({"is_neox_style": False}, {}, "neighbours"),
        ({}, {"use_gemma_norm": True}, "offset"),
    ],
)
def test_a_setting_applies_and_survives_an_export(
    loaded, cli, folder, reference, own, changes, meaning, monkeypatch, tmp_path
):
    config = tiny.drafter_config(own=own, **changes)
    path = told = tiny.save_random_drafter(tmp_path / "in", config)
    ignored = authors_scores(path, reference)
    with monkeypatch.context() as patch:
        if meaning == "neighbours":
            patch.setattr(authors, "apply_rotary_pos_emb", rotate_neighbours)
        elif meaning == "offset":
            patch.setattr(qwen.Qwen3RMSNorm, "forward", offset_norm)
        else:
            told = tiny.save_random_drafter(tmp_path / "told", config | meaning)
        expected = authors_scores(told, reference)
    assert np.nanmax(abs(expected - ignored)) > 0.01
    assert_agree(scores_of(draft_of(loaded, path)), expected)
    assert cli("export", path, "--model", folder, "--out", tmp_path / "out")[0] == 0
    assert_agree(authors_scores(tmp_path / "out", reference), expected)


def test_the_speculators_layout_hides_no_setting(model, folder, tmp_path):
    settings = {"use_gemma_norm": True, "final_logit_softcapping": 2.0, "is_neox_style": False}
    theirs, ours = (
        scores_of(draft_of(model, saved(tmp_path / name, config | settings, DSPARK_WEIGHTS)))
        for name, config in [("a", in_the_library(folder)), ("b", DEEPSPEC)]
    )
    np.testing.assert_array_equal(theirs, ours)
    with pytest.raises(BlockdraftError, match="attention_value_scale"):
        DrafterCheckpoint(saved(tmp_path, in_the_library(folder, attention_value_scale=2), {}))


def test_an_unknown_setting_is_named_and_exported(cli, folder, caplog, tmp_path):
    config = tiny.drafter_config(own={"novelty": 3, "loss_decay_gamma": 7})
    with caplog.at_level(logging.WARNING):
        DrafterCheckpoint(path := tiny.save_random_drafter(tmp_path / "in", config))
    assert "sets novelty, which" in caplog.text
    cli("export", path, "--model", folder, "--out", tmp_path / "out")
    assert DrafterCheckpoint(tmp_path / "out").fields.section("dflash_config")["novelty"] == 3


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_scale_that_engines_disagree_on_is_tried_both_ways(cli, backend, tmp_path):
    folder = tiny.save(tiny.model("gemma2", query_pre_attn_scalar=12), tmp_path / "gemma")
    model, scale = Model.load(folder, Placement(backend, "cpu", 1)), 48**0.5
    unsaid = tiny.save_random_drafter(tmp_path / "unsaid", BASE)
    said = tiny.drafter_config(own={"input_embedding_scale": scale})
    said = tiny.save_random_drafter(tmp_path / "said", said)
    ours = tiny.save_random_drafter(tmp_path / "ours", BASE, {"trained_as": {}})
    cli("export", unsaid, "--model", folder, "--out", tmp_path / "out")
    cli("export", said, "--model", folder, "--format=gguf", "--out", tmp_path / "out.gguf")
    for path, tried in [(said, 0), (ours, 0), (tmp_path / "out", 1), (tmp_path / "out.gguf", 1)]:
        assert isinstance(model.drafting.block_source(path).drafter, ScaleTrial) == tried
    assert not isinstance(model.proposer(unsaid, paper=True).sources[0].drafter, ScaleTrial)

    # Whichever way of drafting a text follows, that way wins.
    _, features = tiny.feed(model.target, model.target.new_cache(0), TEXT, (0, 2))
    for path, expected in [(unsaid, 1), (said, scale)]:
        trial, writer = model.drafting.block_source(unsaid).drafter, drafter_of(model, path)
        contexts, text = {each: each.new_context() for each in (writer, trial)}, TEXT[:2]
        for row in range(8):
            for each, context in contexts.items():
                each.extend(context, [features[row : row + 1]])
            told, _ = (each.draft([context], [text])[0] for each, context in contexts.items())
            tokens, logits = told.candidates(text[-1:])
            text = [*text, int(tokens[logits.argmax()])]
        assert trial.leader == pytest.approx(expected)


def test_a_trial_ends_and_leaves_the_better_scale(target):
    class Scaled(Oracle):
        def draft(self, contexts, texts, depth, embedding_scale):
            self.embedding_scale = embedding_scale
            self._accuracy = 0.8 if embedding_scale == 7 else 0.4
            return super().draft(contexts, texts, depth)

    plain = tiny.run(target, None, request := Request(TEXT, 400))
    drafter = Scaled(plain.tokens, 0)
    job = tiny.run(target, ChainProposer(ScaleTrial(drafter, (1, 7))), request)
    assert job.tokens == plain.tokens and drafter.embedding_scale == 7
    assert drafter.drafts <= job.steps + 48 < 2 * job.steps


def gemma_config(shared):
    sizes = {key: BASE[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    return sizes | {
        **{"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "sliding_window": 4},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1},
        **{"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": shared},
        **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0},
        "max_position_embeddings": 512,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 99}
            | {"partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10},
        },
    }


@torch.no_grad()
def gemma_scores(settings, weights, reference):
    """transformers' own layers, whose attention is given the context's rows before the block's."""
    config = transformers.Gemma4TextConfig(**settings, attn_implementation="eager")
    made, weights = gemma.Gemma4TextModel(config), {k: torch.tensor(v) for k, v in weights.items()}
    assert made.load_state_dict(weights, strict=False).missing_keys == []
    states = reference(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    fused = torch.cat([states[1], states[3]], dim=-1) @ weights["fc.weight"].T
    context = torch.nn.functional.rms_norm(fused, (48,), weights["hidden_norm.weight"], 1e-6)
    for layer in made.layers:
        layer.input_layernorm.register_forward_hook(
            lambda _, __, x: torch.cat([context, x[:, len(TEXT) - 1 :]], dim=1)
        )
    tokens = torch.tensor([TEXT + [tiny.MASK] * 5])
    unmasked = {"full_attention": torch.zeros(1, 1, *tokens.shape[1:] * 2)}
    hidden = made(tokens, attention_mask=unmasked, use_cache=False).last_hidden_state[0, -6:]
    first, second = (weights[f"markov_head.markov_w{n}.weight"] for n in (1, 2))
    logits = 3 * torch.tanh(hidden @ weights["lm_head.weight"].T / 3)
    return (logits + first[TEXT[:6]] @ second.T).numpy()


@pytest.mark.parametrize("shared", [True, False])
def test_deepspecs_drafter_with_gemmas_layers(loaded, reference, shared, tmp_path):
    config = gemma_config(shared) | TAPS | MARKOV | {"block_size": 6, "model_type": "gemma4_text"}
    config["architectures"] = ["Gemma4DSparkModel"]
    weights = tiny.drafter_weights(config) | tables_of(reference)
    weights |= {f"layers.{i}.layer_scalar": np.float32([0.7]) for i in range(2)}
    ours = scores_of(draft_of(loaded, saved(tmp_path, config, weights)))
    assert_agree(ours, gemma_scores(gemma_config(shared), weights, reference))


@pytest.mark.parametrize(
    "config",
    [
        tiny.drafter_config(own=SCALED, is_causal=True),
        tiny.drafter_config(True, {"selector_top_k": 6}, **MIXED, is_causal=False),
        tiny.drafter_config(**DSPARK, rope_is_neox_style=False, use_gemma_norm=True),
    ],
)
def test_a_gguf_export_loads_again(loaded, cli, folder, config, tmp_path):
    weights = {
        k: np.float32(np.round(v * 64) / 64) for k, v in tiny.drafter_weights(config).items()
    }
    source, out = saved(tmp_path / "in", config, weights), tmp_path / "out.gguf"
    assert cli("export", source, "--model", folder, "--format=gguf", "--out", out)[0] == 0
    assert cli("export", out, "--model", folder, "--out", tmp_path / "back")[0] == 0
    expected = scores_of(draft_of(loaded, source))
    for path in (out, tmp_path / "back"):
        np.testing.assert_allclose(scores_of(draft_of(loaded, path)), expected, atol=1e-3)


def rewritten(source, path, settings=(), tensors=(), kind=None):
    """A GGUF file with some things changed, and with its matrices quantised if `kind` is given."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "dflash")
    values = {k: x.contents() for k, x in reader.fields.items() if not k.startswith("GGUF.")}
    for key, value in (values | dict(settings)).items():
        if value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors}
    for name, tensor in (stored | dict(tensors)).items():
        fits = kind and tensor.ndim == 2 and tensor.shape[1] % 32 == 0
        data = gguf.quantize(tensor, kind) if fits else tensor
        writer.add_tensor(name, data, raw_dtype=kind if fits else None)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    return path


@pytest.fixture
def exported(cli, folder, tmp_path):
    config = tiny.drafter_config(**DSPARK | {"markov_rank": 32}, intermediate_size=64)
    source = tiny.save_random_drafter(tmp_path / "in", config)
    cli("export", source, "--model", folder, "--format=gguf", "--out", tmp_path / "whole.gguf")
    return tmp_path / "whole.gguf"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_quantised_gguf_drafts_as_its_values_do(loaded, cli, folder, exported, kind, tmp_path):
    small = rewritten(exported, tmp_path / "a.gguf", kind=gguf.GGMLQuantizationType[kind])
    assert DrafterCheckpoint(small).tensors.format_of("fc.weight") == kind
    expected = scores_of(draft_of(loaded, rewritten(small, tmp_path / "b.gguf")))
    assert_agree(scores_of(draft_of(loaded, small)), expected, atol=0.2)  # Inputs are rounded.
    command = ["generate", "Hi", "--model", folder, "--backend", loaded.target.backend]
    plain, drafted = (cli(*command, "--max-tokens=9", "--drafter", x) for x in ("none", small))
    assert drafted[:2] == (0, plain[1])


@pytest.mark.parametrize(("kind", "fitted_again"), [("Q8_0", True), ("Q4_0", False)])
def test_a_gguf_below_eight_bits_runs_as_it_is(
    model, exported, kind, fitted_again, monkeypatch, tmp_path
):
    formats, pack = set(), packing._pack
    monkeypatch.setattr(
        packing, "_pack", lambda *x: formats.add((x[1][0].format, x[2])) or pack(*x)
    )
    small = rewritten(exported, tmp_path / "a.gguf", kind=gguf.GGMLQuantizationType[kind])
    assert np.isfinite(scores_of(draft_of(model, small, paper=False))).any()
    assert (kind, None) in formats and ((kind, "int8") in formats) == fitted_again


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"general.architecture": "qwen3"}, {}, "architecture 'qwen3'"),
        ({"dflash.attention.value_scale": 0.5}, {}, "value_scale"),
        ({"dflash.target_layers": None}, {}, "dflash.target_layers .* is missing"),
        ({"dflash.target_layers": [0, 2]}, {}, "start at 1"),
        ({"tokenizer.ggml.mask_token_id": None}, {}, "mask_token_id"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(6, np.float32)}, "attn_sinks"),
    ],
)
def test_a_gguf_that_cannot_be_run_is_refused_by_name(exported, settings, tensors, cause, tmp_path):
    with pytest.raises(BlockdraftError, match=cause):
        DrafterCheckpoint(rewritten(exported, tmp_path / "bad.gguf", settings, tensors))


# The converter knows only the vocabularies of real models.
DRIVER = """
import json, sys
import convert_hf_to_gguf as converter
from conversion.qwen import DFlashModel

def set_vocab(self):
    self.gguf_writer.add_token_list([str(token) for token in range(self.hparams["vocab_size"])])
    self.gguf_writer.add_mask_token_id(self.hparams["dflash_config"]["mask_token_id"])

DFlashModel.set_vocab = set_vocab
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    converter.main()
"""


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_what_llama_cpps_converter_writes_drafts_as_its_source(model, folder, reference, tmp_path):
    tables, tokens = tables_of(reference), np.arange(1, 201, 2)
    small = {"d2t": tokens - np.arange(100), "lm_head.weight": tables["lm_head.weight"][tokens]}
    small["markov_head.markov_w2.weight"] = DSPARK_WEIGHTS["markov_head.markov_w2.weight"][tokens]
    library = in_the_library(folder, draft_vocab_size=100, architectures=["DSparkDraftModel"])
    dflash = ("causal sliding layer", "causal", "scaled and capped", "dflash2 with everything")
    configs = [*map(CONFIGS.get, dflash), BASE | {"rope_parameters": NEW_ROTARY}]
    cases = [(config, tiny.drafter_weights(config)) for config in configs] + [
        (DEEPSPEC, DSPARK_WEIGHTS | tables),
        (DEEPSPEC | {"markov_rank": 0}, tiny.drafter_weights(BASE) | tables),
        (DSPARK_LAYOUTS["SpecForge"], DSPARK_WEIGHTS),
        (DSPARK_LAYOUTS["Liquid"] | {"rope_is_neox_style": False}, DSPARK_WEIGHTS),
        (library, DSPARK_WEIGHTS | small),
    ]
    paths = [saved(tmp_path / str(number), *case) for number, case in enumerate(cases)]
    options = ["--outtype=f32", f"--target-model-dir={folder}"]
    commands = json.dumps([[str(x), f"--outfile={x}.gguf", *options] for x in paths])
    source = os.environ["LLAMA_CPP_SOURCE"]
    subprocess.run([sys.executable, "-c", DRIVER, commands], cwd=source, check=True)
    for path in paths:
        converted, expected = (scores_of(draft_of(model, x)) for x in (f"{path}.gguf", path))
        np.testing.assert_allclose(converted, expected, atol=1e-4, err_msg=path.name)
