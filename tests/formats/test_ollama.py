"""Files as Ollama's converter writes them, and as its store keeps them."""

import json
import re

import gguf
import numpy as np
import pytest
import tiny
from ggufs import save_gguf, tensors_of, vocabulary_of, write_gguf
from llama_logits import llama_cpp_logits, needs_llama_cpp
from text.vocabularies import sentencepiece_model
from variants import DELTA_NET, LINEAR, VARIANTS, assert_matches, made_from

from blockdraft import LLM, BlockdraftError
from blockdraft.api.source import Source
from blockdraft.formats.gguf.reader import GgufFile

OTHER_MODELS = ("v.blk.0.attn_q.weight", "mm.input_projection.weight", "a.blk.0.ln1.weight")
SEEING = {"vision.block_count": 27, "mm.tokens_per_image": 256, "image_token_id": 9}
WINDOW = {"attention.sliding_window": 9}
GEMMA3 = VARIANTS["gemma 3 plain"] | {"initializer_range": 0.05}
EXPERTS = {"expert_count": 7, "expert_used_count": 3, "expert_feed_forward_length": 21}
QWEN = DELTA_NET | {"linear_num_key_heads": 6, "linear_value_head_dim": 10}  # None is reordered.
QWEN_FILE = SEEING | {
    **{"mrope_sections": [1, 1, 0], "rope.mrope_section": [1, 1, 0]},
    **{"rope.dimension_sections": [1, 1, 0], "rope.mrope_interleaved": True},
    **{"attention.head_count_kv": [0, 0, 0, 2], "full_attention_interval": 4},
    **{"ssm.inner_size": 60, "ssm.state_size": 10, "ssm.conv_kernel": 4},
    **{"ssm.group_count": 6, "ssm.time_step_rank": 6, "ssm.v_head_reordered": True},
    **{"rope.dimension_count": 4, "vision_start_token_id": 7},
}
MISTRAL_FILE = {"image_token_index": 10, "spatial_merge_size": 2, "vision.head_count": 16}
GEMMA4_FILE = WINDOW | {
    **{"attention.key_length": 16, "attention.key_length_swa": 12, "audio.block_count": 12},
    **{"rope.dimension_count": 16, "rope.dimension_count_swa": 12, "rope.freq_base_swa": 1e4},
    **{"attention.sliding_window_pattern": [True, False] * 2, "attention.shared_kv_layers": 0},
    **{"embedding_length_per_layer_input": 0},
}
# An architecture, the model's settings, and the file's.
CASES = {
    "llama": ("llama", {"head_dim": 16}, {"attention.head_dim": 16, "rope.dimension_count": 12}),
    "gemma 3 1B": (
        "gemma3",
        GEMMA3 | {"num_hidden_layers": 26},
        WINDOW
        | {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
        | {"final_logit_softcapping": 0.5},
    ),
    "gemma 3 4B": (
        "gemma3",
        GEMMA3
        | {"max_position_embeddings": 131072, "initializer_range": 0.2}
        | {"rope_scaling": LINEAR | {"factor": 8.0}},
        WINDOW | SEEING | {"rope.freq_base": None, "attention.layer_norm_rms_epsilon": None},
    ),
    "gemma 4": (
        "gemma4",
        VARIANTS["gemma 4"],
        GEMMA4_FILE
        | {"attention.shared_kv_layers": 2, "feed_forward_length": [77, 77, 154, 154]}
        | {"embedding_length_per_layer_input": 7, "final_logit_softcapping": 3.0},
    ),
    "gemma 4 moe": (
        "gemma4",
        VARIANTS["gemma 4 moe"],
        GEMMA4_FILE | EXPERTS | {"attention.head_count_kv": [2, 1] * 2},
    ),
    "mistral small": (
        "mistral3",
        {"family": "mistral", "sliding_window": None},
        MISTRAL_FILE
        | {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0},
    ),
    "ministral 3": (
        "mistral3",
        VARIANTS["ministral 3"],
        MISTRAL_FILE
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling_beta": 0.3}
        | {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
        | {"rope.scaling.original_context_length": 16},
    ),
    "qwen3.5": ("qwen35", VARIANTS["qwen3.5"] | QWEN, QWEN_FILE),
    "qwen3.5 moe": (
        "qwen35moe",
        VARIANTS["qwen3.5 moe"] | QWEN,
        QWEN_FILE
        | EXPERTS
        | {"feed_forward_length": 0, "expert_shared_feed_forward_length": 19}
        | {"norm_top_k_prob": True},
    ),
    "gpt-oss": (
        "gptoss",
        VARIANTS["gpt-oss"],
        WINDOW
        | {"expert_count": 5, "expert_used_count": 2}
        | {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096},
    ),
    "lfm2": (
        "lfm2",
        VARIANTS["lfm2"],
        {"attention.head_count_kv": [0, 0, 2, 0], "shortconv.l_cache": 3}
        | {"feed_forward_length": 77},
    ),
    "lfm2 moe": (
        "lfm2moe",
        VARIANTS["lfm2 moe"] | {"routed_scaling_factor": 1.0},
        EXPERTS
        | {"attention.head_count_kv": [0, 0, 2, 0], "shortconv.l_cache": 3}
        | {"leading_dense_block_count": 1, "expert_gating_func": 2},
    ),
    "qwen2.5 vl": ("qwen25vl", {"family": "qwen2"}, SEEING | {"rope.mrope_section": [2, 2, 2]}),
    "qwen3 vl moe": (
        "qwen3vlmoe",
        VARIANTS["qwen3 moe"],
        SEEING | {"expert_count": 7, "expert_used_count": 3, "norm_top_k_prob": True},
    ),
}
# From transformers' names, in turn. The first part is each architecture's own.
NAMES = {
    "gemma": "post_attention_layernorm>post_attention_norm pre_feedforward_layernorm$>ffn_norm "
    "feedforward_layernorm>ffw_norm embed_tokens_per_layer>per_layer_token_embd "
    "per_layer_model_projection>per_layer_model_proj per_layer_projection_norm>per_layer_proj_norm "
    "per_layer_input_gate>inp_gate per_layer_projection>proj post_per_layer_input_norm>post_norm "
    "layer_scalar>layer_output_scale.weight router.proj>ffn_gate_inp router>ffn_gate_inp",
    "qwen35": "post_attention_layernorm>post_attention_norm linear_attn.in_proj_qkv>attn_qkv "
    "linear_attn.in_proj_z>attn_gate linear_attn.in_proj_a>ssm_alpha "
    "linear_attn.in_proj_b>ssm_beta A_log>a dt_bias>dt out_proj>out linear_attn.>ssm_ "
    r"mlp.shared_expert_gate>ffn_gate_inp_shexp mlp.shared_expert.(\w+)_proj>ffn_\1_shexp",
    "gptoss": "self_attn.o_proj>attn_out",
    "lfm2": "embedding_norm>norm operator_norm>attn_norm self_attn.out_proj>attn_output "
    r"_layernorm>_norm \.conv\.>.shortconv. feed_forward.w1>ffn_gate feed_forward.w2>ffn_down "
    "feed_forward.w3>ffn_up feed_forward.expert_bias>exp_probs_b.bias feed_forward>mlp",
    "": r"^model\.> ^layers>blk ^norm>output_norm lm_head>output embed_tokens>token_embd "
    r"input_layernorm>attn_norm post_attention_layernorm>ffn_norm o_proj>output self_attn.>attn_ "
    r"(mlp.)?experts.(\w+)_proj_bias>ffn_\2_exps.bias (mlp.)?experts.(\w+)_proj>ffn_\2_exps.weight "
    r"mlp.(gate|router)$>ffn_gate_inp mlp\.>ffn_ (\.(attn|ffn)_\w+)_proj$>\1",
}


def ollamas_tensors(made, architecture):
    if architecture in ("llama", "mistral3", "gemma3"):
        return tensors_of(made, architecture)
    rules = [x for key in NAMES if architecture.startswith(key) for x in NAMES[key].split()]
    tensors = {}
    for key, tensor in made.state_dict().items():
        name, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", key).groups()
        for rule in rules:
            name = re.sub(*rule.split(">"), name, count=1)
        name, array = name + suffix, tensor.numpy()
        if architecture.startswith("qwen35") and re.search("(?<!ssm)_norm", name):
            array = array + 1
        if architecture == "gptoss" and name.endswith("_exps.weight"):
            array = array.swapaxes(1, 2)
        array = -np.exp(array) if name.endswith("ssm_a") else array
        array = array.squeeze(1) if array.ndim == 3 and "conv" in name else array
        parts = {name: array}
        if "gate_up" in name and architecture != "gemma4":
            alternate = architecture == "gptoss"
            halves = (array[:, ::2], array[:, 1::2]) if alternate else np.split(array, 2, 1)
            names = (name.replace("gate_up", x) for x in ("gate", "up"))
            parts = dict(zip(names, halves, strict=True))
        tensors |= {name: np.ascontiguousarray(part) for name, part in parts.items()}
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.float32([1, 1, *[1e30] * 6])
        if made.config.num_kv_shared_layers:  # Google's checkpoints have these, and never use them.
            for name in ("attn_k", "attn_k_norm", "attn_v"):
                tensors[f"blk.2.{name}.weight"] = tensors[f"blk.0.{name}.weight"]
    return tensors


def save_as_ollama(path, case, made=None, **tensors):
    architecture, config, own = CASES[case]
    made = made or made_from(config)
    get = made.config.to_dict().get
    rope = get("rope_parameters").get("full_attention", get("rope_parameters"))
    settings = {
        **{"block_count": get("num_hidden_layers"), "embedding_length": get("hidden_size")},
        "context_length": get("max_position_embeddings"),
        "feed_forward_length": get("intermediate_size"),
        **{"attention.head_count": 4, "attention.head_count_kv": 2},
        "attention.key_length": get("head_dim"),
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps") or get("norm_eps"),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    values = {f"{architecture}.{key}": value for key, value in (settings | own).items()}
    values |= vocabulary_of(
        tiny.tokenizer(), tiny.VOCAB, "default" if case == "gpt-oss" else "qwen2"
    )
    others = OTHER_MODELS * architecture.startswith(("gemma4", "mistral3", "qwen"))
    others += ("mtp.norm.weight",) * ("qwen3.5" in case) + OTHER_MODELS[:2] * ("4B" in case)
    own = ollamas_tensors(made, architecture) | dict.fromkeys(others, np.ones(4, np.float32))
    return write_gguf(path, architecture, values, own | tensors), made


@pytest.mark.parametrize("case", CASES)
def test_a_file_matches_transformers(case, tmp_path):
    path, made = save_as_ollama(tmp_path / "m", case)
    assert_matches(tiny.native(path), made)


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_reads_the_translation_as_we_do(case, tmp_path):
    file = GgufFile(save_as_ollama(tmp_path / "m", case)[0])
    architecture = file.metadata["general.architecture"]
    # What llama.cpp needs spelt out, and the one way in which it differs for gpt-oss.
    more = {"attention.value_length": file.metadata.get(f"{architecture}.attention.key_length")}
    more |= {
        "gemma4": {"attention.value_length_swa": 12},
        "qwen35": {"rope.dimension_sections": [1, 1, 0, 0]},
        **{x: {"rope.dimension_sections": [2, 2, 2, 0]} for x in ("qwen2vl", "qwen3vl")},
        "gpt-oss": {"rope.scaling.yarn_truncate": True},
    }.get(architecture.removesuffix("moe"), {})
    values = file.metadata | {f"{architecture}.{key}": value for key, value in more.items()}
    tensors = {name: file.raw(name).view(np.float32) for name in file.shapes}
    target = tiny.native(path := write_gguf(tmp_path / "t", architecture, values, tensors))
    ours = tiny.feed(target, target.new_cache(0), tiny.tokens(20))[0]
    assert np.std(ours - llama_cpp_logits(path, tiny.tokens(20))) < 0.005 * np.std(ours)


@pytest.mark.parametrize("case", ["gpt-oss", "qwen3.5 moe", "gemma 4 moe", "lfm2"])
def test_any_tensor_may_be_bfloat16(case, tmp_path):
    """llama.cpp's converter widens small ones, such as experts' biases. Ollama's may not."""
    file, kind = GgufFile(save_as_ollama(tmp_path / "m", case)[0]), gguf.GGMLQuantizationType.BF16
    names = file.shapes.keys() - {"rope_freqs.weight"}
    narrow = {x: (kind, gguf.quantize(file.raw(x).view(np.float32), kind)) for x in names}
    wide = {name: gguf.dequantize(data, kind) for name, (_, data) in narrow.items()}
    logits = []
    for name, tensors in (("narrow", narrow), ("wide", wide)):
        tensors |= {x: file.raw(x).view(np.float32) for x in file.shapes.keys() - names}
        architecture = file.metadata["general.architecture"]
        target = tiny.native(write_gguf(tmp_path / name, architecture, file.metadata, tensors))
        logits.append(tiny.feed(target, target.new_cache(0), tiny.tokens(20))[0])
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_gpt_oss_with_alternating_rows_is_refused(tmp_path):
    fused = {"blk.0.ffn_gate_up_exps.weight": np.ones((5, 64, 48), np.float32)}
    with pytest.raises(BlockdraftError, match="first layout of gpt-oss; pull it again"):
        tiny.native(save_as_ollama(tmp_path / "m", "gpt-oss", **fused)[0])


def with_tokens(*controls, **more):
    """Metadata for the tiny vocabulary with other control tokens, and no template."""
    values = vocabulary_of(tiny.tokenizer(), tiny.VOCAB) | {"tokenizer.chat_template": None}
    values["tokenizer.ggml.tokens"][tiny.START : tiny.START + len(controls)] = controls
    return values | {f"tokenizer.ggml.{key}": value for key, value in more.items()}


@pytest.mark.parametrize("given", [None, "default"])
@pytest.mark.parametrize(
    ("architecture", "token", "name"),
    [
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "[INST]", "tekken"),
        ("mistral3", "<s>", "tekken"),
        ("gptoss", "<s>", "gpt-4o"),
        ("lfm2", "<s>", "lfm2"),
        ("llama", "<s>", None),
    ],
)
def test_an_unnamed_pre_tokenizer_is_found(architecture, token, name, given, tmp_path):
    path = write_gguf(tmp_path / "m", architecture, with_tokens(token, pre=given), {})
    assert GgufFile(path).metadata.get("tokenizer.ggml.pre") == name


def test_gemma_3_gets_sentencepieces_own_ids(tmp_path):
    whole = ["<td>", "</td>", "\n", "\n\n"]
    model = sentencepiece_model(user_defined_symbols=whole, add_dummy_prefix=False)
    ids = range(model.vocab_size())
    kinds = [6 if model.is_byte(i) else 3 if model.is_control(i) else 1 for i in ids]
    vocabulary = {
        **{"model": "llama", "add_padding_token": False, "token_type": [2, *kinds[1:], 4]},
        "tokens": [*map(model.id_to_piece, ids), "<image_soft_token>"],
        "scores": [*map(model.get_score, ids), -1000.0],
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    table = {"token_embd.weight": np.ones((len(ids), 2), np.float32)}
    tokenizer = Source(write_gguf(tmp_path / "m", "gemma3", values, table)).tokenizer()
    text = "the width\n\n<td>text</td>\n<image_soft_token>"
    assert tokenizer.encode_text(text) == model.encode(text)


def test_gemma_4_is_tokenised_by_its_merges(tmp_path):
    values = with_tokens(model="llama", pre="gemma4", add_padding_token=False)
    tokenizer = Source(write_gguf(tmp_path / "m", "gemma4", values, {})).tokenizer()
    assert tokenizer.encode_text("aĀĀ") == [tokenizer.inner.token_to_id(x) for x in ("a", "ĀĀ")]


def test_every_listed_end_token_ends_an_answer(tmp_path):
    values = with_tokens(
        "<a>", "<b>", "<c>", "<d>", eos_token_ids=[tiny.EOS, tiny.MASK, tiny.START]
    )
    tokenizer = Source(write_gguf(tmp_path / "m", "llama", values, {})).tokenizer()
    assert tokenizer.eos_tokens == {tiny.EOS, tiny.MASK, tiny.START}


CHATML = ("<|im_start|>", "<|im_end|>")
TURNS = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>{{ end }}"
GO_INFILL = "{{ if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}{{ else }}{{ .Prompt }}{{ end }}"


@pytest.fixture
def stored(reference, tmp_path):
    """A model in Ollama's store, with a damaged manifest and another model's beside its own."""

    def store(metadata, template=None, **config):
        (blobs := tmp_path / "blobs").mkdir()
        (tags := tmp_path / "manifests/registry/library/tiny").mkdir(parents=True)
        (blobs / "sha256-c").write_text(json.dumps(config))
        (blobs / "sha256-t").write_text(template or "")
        (tags / "damaged").write_text("[")
        for tag, digests in {"another": "xt", "latest": "mt" if template else "m"}.items():
            layers = [
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
                for kind, digest in zip(("model", "template"), digests, strict=False)
            ]
            (tags / tag).write_text(
                json.dumps({"config": {"digest": "sha256:c"}, "layers": layers})
            )
        return save_gguf(blobs / "sha256-m", reference, metadata=metadata)

    return store


@pytest.mark.parametrize("how", [{"template": GO_CHATML}, {"renderer": "qwen3.5"}])
def test_a_chat_model_without_a_jinja_template_holds_a_conversation(stored, how):
    path = stored(with_tokens(*CHATML), **how)
    assert LLM(path, "none", threads=1).generate(TURNS, max_tokens=2).token_ids
    tokens = Source(path).tokenizer().encode(TURNS)
    assert (tokens.count(tiny.START), tokens.count(tiny.EOS)) == (4, 3)


@pytest.mark.skipif("sys.platform == 'win32'", reason="links need a privilege")
def test_a_link_into_the_store_or_out_of_it_keeps_the_chat_format(stored, tmp_path):
    path = stored(with_tokens(*CHATML), GO_CHATML)
    (link := tmp_path / "link.gguf").symlink_to(path)
    assert tiny.START in Source(link).tokenizer().encode("Hi")
    (disk := tmp_path / "another disk").mkdir()
    path.parent.symlink_to(path.parent.rename(disk / "weights"), target_is_directory=True)
    assert tiny.START in Source(path).tokenizer().encode("Hi")


@pytest.mark.parametrize("template", [None, "{{ .Prompt }}\n", GO_INFILL])
def test_a_base_model_continues_plain_text(stored, template):
    path = stored(with_tokens(*CHATML, add_padding_token=False), template)
    assert len(Source(path).tokenizer().encode("Hi")) == 2


@pytest.mark.parametrize(("trait", "is_chat"), [({}, False), ({"add_padding_token": False}, True)])
def test_outside_the_store_only_ollamas_own_file_is_taken_for_a_chat_model(
    trait, is_chat, tmp_path
):
    path = write_gguf(tmp_path / "m", "llama", with_tokens(*CHATML, **trait), {})
    assert (tiny.START in Source(path).tokenizer().encode("Hi")) == is_chat


def test_a_files_own_template_goes_first(stored):
    path = stored(with_tokens(*CHATML) | {"tokenizer.chat_template": "{{ messages }}"}, GO_CHATML)
    assert Source(path).tokenizer().template_source == "{{ messages }}"


def test_a_format_that_is_not_known_is_refused_with_remedies_that_work(cli, stored, tmp_path):
    path = stored(with_tokens(*CHATML), "### Instruction:\n{{ .Prompt }}\n### Response:\n")
    command = "generate", "Hi", "--model", path, "--threads=1", "--max-tokens=2"
    status, output, notes = cli(*command)
    assert status and not output and "--chat-template, or use --raw" in notes
    (template := tmp_path / "own.jinja").write_text(tiny.TEMPLATE)
    assert cli(*command, "--raw")[0] == cli(*command, "--chat-template", template)[0] == 0
