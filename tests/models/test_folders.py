"""A folder's settings and weights mean what they mean to transformers, however it was saved."""

import json

import pytest
import safetensors.torch
import tiny
import torch
import transformers
from variants import (
    FAMILIES,
    SLIDING,
    VARIANTS,
    WITH_VISION,
    YARN,
    assert_matches,
    made_from,
    made_with_vision,
    rotary,
)

from blockdraft import LLM, BlockdraftError
from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models import families

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_same_as_loaded(folder, kind=transformers.AutoModelForCausalLM):
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = kind.from_pretrained(folder, dtype=torch.float32, **plainly)
    assert_matches(tiny.native(folder), reference)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(tiny.read_tensors(path)), path, {"format": "pt"})


@pytest.mark.parametrize("name", families.FAMILIES)
@pytest.mark.parametrize("given", [{}, {"use_sliding_window": True}, {"rope_parameters": None}])
def test_what_a_config_leaves_out_is_transformers_default(name, given):
    family = families.FAMILIES[name]
    if name == "granitemoehybrid":
        given = given | {"layer_types": ["attention"] * 32, "num_local_experts": 0}
    if name == "glm4_moe":  # Its default sizes give heads that cannot rotate.
        given = given | {"head_dim": 128}
    whole = transformers.AutoConfig.for_model(name, **given).to_dict()
    sparse = Fields(given | {"model_type": name}, "a test").with_defaults(family.defaults)
    assert family.describe(sparse) == family.describe(Fields(whole, "a test"))
    assert sparse.flag("tie_word_embeddings") == whole.get("tie_word_embeddings", False)


LONG = {"max_position_embeddings": 8192}
EDITS = {
    "a window of the default size": (
        {"family": "qwen3", **SLIDING, **LONG},
        {"sliding_window": ...},
    ),
    "windows from a layer on": ({"family": "qwen2", **SLIDING}, {"layer_types": ...}),
    "a window that is not used": (
        {"family": "qwen2", **SLIDING},
        {"layer_types": ..., "use_sliding_window": False},
    ),
    "a null window": (FAMILIES["mistral"], {"sliding_window": None}),
    "null caps": (
        FAMILIES["gemma 2"],
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "absent caps": (
        FAMILIES["gemma 2"],
        {"attn_logit_softcapping": ..., "final_logit_softcapping": ...},
    ),
    "null key heads": (
        {"family": "qwen2", "num_key_value_heads": 4},
        {"num_key_value_heads": None},
    ),
    "Mistral with layer types": (FAMILIES["ministral"], {"model_type": "mistral"}),
    "SmolLM3 by its interval": (
        FAMILIES["smollm3"],
        {"no_rope_layers": ..., "layer_types": ..., "no_rope_layer_interval": 3},
    ),
    "Gemma 3's older spelling": (
        FAMILIES["gemma 3"],
        {"rope_parameters": ..., "layer_types": ..., "sliding_window_pattern": 3}
        | {"rope_theta": 900, "rope_local_base_freq": 40}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 4.0},
    ),
    "Phi-3's older spelling": (
        FAMILIES["phi 4"],
        {"rope_parameters": ..., "rope_theta": 700.0, "partial_rotary_factor": 0.5}
        | {"rope_scaling": {"type": "su", "short_factor": [1, 1, 2], "long_factor": [2, 3, 9]}},
    ),
    "LFM2-MoE's plainest router": (
        FAMILIES["lfm2 moe"] | {"use_expert_bias": False},
        {"norm_topk_prob": False},
    ),
    "two original lengths": (rotary(YARN), {"original_max_position_embeddings": 32}),
}


@pytest.mark.parametrize("case", EDITS)
def test_other_ways_to_write_a_config(case, tmp_path):
    settings, changes = EDITS[case]
    tiny.edit_json(tiny.save(made_from(settings), tmp_path) / "config.json", **changes)
    assert_same_as_loaded(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "relu"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", rotary(rope_type="dynamic", factor=2.0), "dynamic"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gemma 2", {"hidden_activation": "gelu"}, "activation gelu"),
        ("gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma 3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("granite 4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite 4", {"layer_types": ["mamba", "attention"] * 2}, "Mamba"),
        ("glm 4 moe", {"n_group": 7}, "n_group"),
        ("qwen3 next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3 next", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(family, changes, named, tmp_path):
    tiny.edit_json(tiny.save(made_from(FAMILIES[family]), tmp_path) / "config.json", **changes)
    with pytest.raises(Unsupported, match=named):
        tiny.native(tmp_path)


def test_a_drafter_is_not_taken_for_a_model(drafter_folder):
    with pytest.raises(BlockdraftError, match="is a drafter"):
        LLM(drafter_folder, backend="native")


TIED_TENSORS = {
    "the embedding alone": lambda x: x,
    "the head alone": lambda x: {HEAD if k == EMBEDDING else k: v for k, v in x.items()},
    "both": lambda x: x | {HEAD: x[EMBEDDING].clone()},
    "two that differ": lambda x: x | {HEAD: x[EMBEDDING].flip(0)},
    "no prefix": lambda x: {k.removeprefix("model."): v for k, v in x.items()},
    "stored frequencies": lambda x: (
        x | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    ),
    "mixed precisions": lambda x: {
        k: v.to([torch.float16, torch.bfloat16, torch.float32][len(k) % 3]) for k, v in x.items()
    },
}


@pytest.mark.parametrize("case", TIED_TENSORS)
def test_ways_to_store_a_tied_model(case, tmp_path):
    edit_tensors(tiny.save(made_from(VARIANTS["tied"]), tmp_path), TIED_TENSORS[case])
    assert_same_as_loaded(tmp_path)


def test_safetensors_own_way_to_save_a_model(tmp_path):
    tiny.save(made := made_from(VARIANTS["tied"]), tmp_path)
    safetensors.torch.save_model(made, tmp_path / "model.safetensors")
    assert_matches(tiny.native(tmp_path), made)


def test_a_layer_that_predicts_further_tokens_is_left_out(tmp_path):
    tiny.save(made := made_from(FAMILIES["glm 4 moe"]), tmp_path)
    edit_tensors(tmp_path, lambda x: x | {"model.layers.4.enorm.weight": torch.ones(48)})
    assert_matches(tiny.native(tmp_path), made)


def test_an_untied_model_never_borrows_its_embedding(reference, tmp_path):
    edit_tensors(tiny.save(reference, tmp_path), lambda x: {k: x[k] for k in x if k != HEAD})
    with pytest.raises(BlockdraftError, match="lacks the tensor lm_head"):
        tiny.native(tmp_path)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_shards_of_any_name(reference, index, tmp_path):
    usual = tiny.save(reference, tmp_path, max_shard_size="90KB") / "model.safetensors.index.json"
    text = usual.read_text().replace("model-0000", "part ")
    usual.unlink()
    (tmp_path / index).write_text(text)
    for shard in tmp_path.glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-0000", "part ")))
    if index != usual.name:
        tiny.edit_json(tmp_path / "config.json", transformers_weights=index)
    assert_same_as_loaded(tmp_path)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_config_may_name_the_weights(reference, folder, backend, tmp_path):
    (tiny.save(reference, tmp_path) / "model.safetensors").rename(tmp_path / "own.safetensors")
    tiny.edit_json(tmp_path / "config.json", transformers_weights="own.safetensors")
    ours, usual = (LLM(x, "none", backend=backend, threads=1) for x in (tmp_path, folder))
    assert (
        ours.generate("Hi", max_tokens=9).token_ids == usual.generate("Hi", max_tokens=9).token_ids
    )


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
MULTIMODAL = [
    ("gemma3", "gemma 3", "siglip_vision_model", {"mm_tokens_per_image": 4}),
    ("mistral3", "mistral", "pixtral", {"tie_word_embeddings": False}),
    ("mistral3", "ministral 3", "pixtral", {}),
    ("llava", "llama", "clip_vision_model", {}),
    ("llava", "tied", "clip_vision_model", {}),
    ("llava_next", "mistral", "clip_vision_model", {}),
    ("llava_onevision", "qwen2", "siglip_vision_model", {}),
]


@pytest.mark.parametrize("older_names", [True, False])
@pytest.mark.parametrize(("kind", "text", "vision", "more"), MULTIMODAL)
def test_a_multimodal_model_runs_as_its_text_model(kind, text, vision, more, older_names, tmp_path):
    inner = made_from(VARIANTS[text])
    config = transformers.AutoConfig.for_model(
        kind, text_config=inner.config, vision_config=VISION | {"model_type": vision}, **more
    )
    made = transformers.AutoModelForImageTextToText.from_config(config)
    made.model.language_model.load_state_dict(inner.model.state_dict())
    tiny.save(made, tmp_path, save_original_format=older_names)
    names = tiny.read_tensors(tmp_path / "model.safetensors")
    assert any(name.startswith("model.language_model.") for name in names) != older_names

    # As in published checkpoints, the text's config holds only what is not a default.
    saved = json.loads((tmp_path / "config.json").read_text())["text_config"]
    usual = type(inner.config)().to_dict()
    sparse = {k: v for k, v in saved.items() if k == "model_type" or v != usual.get(k)}
    tiny.edit_json(tmp_path / "config.json", text_config=sparse)
    assert_same_as_loaded(tmp_path, transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize("older_names", [True, False])
@pytest.mark.parametrize("kind", WITH_VISION)
def test_a_model_that_always_has_vision_runs_as_its_text_model(kind, older_names, tmp_path):
    tiny.save(made := made_with_vision(kind), tmp_path, save_original_format=older_names)
    if older_names and kind.startswith("qwen2"):  # As they were published.
        axes = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
        tiny.edit_json(tmp_path / "config.json", text_config=..., **tiny.SHAPE, **axes)
    assert_matches(tiny.native(tmp_path), made)
