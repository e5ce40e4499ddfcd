"""Each family, converted by llama.cpp's own converter, against transformers and llama.cpp.

Set LLAMA_CPP_SOURCE to a checkout of llama.cpp, or to what scripts/fetch-llama-cpp prints.
"""

import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tiny
import torch
from llama_logits import llama_cpp_logits, needs_llama_cpp
from safetensors.torch import save_file
from variants import (
    FAMILIES,
    VARIANTS,
    WITH_VISION,
    assert_matches,
    made_from,
    made_with_vision,
    rotary,
)

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="set LLAMA_CPP_SOURCE to llama.cpp's source")

# One process, because importing it is slow and it brings its own `gguf`. It knows only the
# vocabularies of real models, so these files have none.
DRIVER = """
import json, sys
import convert_hf_to_gguf as converter
from conversion.base import ModelBase, TextModel

def prepare_metadata(self, vocab_only):
    ModelBase.prepare_metadata(self, vocab_only)
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

TextModel.prepare_metadata = prepare_metadata
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    converter.main()
"""
# The converter drops what a real model of the family never has, or what llama.cpp cannot run.
FULL = {"use_sliding_window": False, "sliding_window": None}
SQUARE_STATES = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
CONVERTIBLE = {
    **dict.fromkeys(("qwen2", "qwen3", "smollm3"), FULL),
    "mistral": {"sliding_window": None},
    "granite 4": {"intermediate_size": 61, "mamba_d_head": 24},
    "gemma 3": {"layer_types": None, "num_hidden_layers": 7},
    **{kind: {"rms_norm_eps": 1e-12} for kind in ("qwen2_vl", "qwen2_5_vl")},  # llama.cpp takes 0.
    "qwen3.5 moe": SQUARE_STATES | rotary(mrope_section=[1, 1, 0], partial_rotary_factor=0.25),
    "qwen3 next": SQUARE_STATES,
    "muse_glimmer": {"post_norm_eps": 1e-8},
    "lfm2 moe": {"routed_scaling_factor": 1.0},
    "glm": {"rms_norm_eps": 1e-5, "seq_length": 512},
}
LEFT_OUT = (
    "ministral",
    "granite 4 unrotated",
    "gemma 2 scaled",
    "qwen3 moe in places",
    "lfm2 biased",
)
# llama.cpp cannot load these tiny models, or only its latest versions can.
NOT_COMPARED = (*LEFT_OUT, "smollm3", "qwen3.5", "muse_glimmer")
CASES = {name: (name, []) for name in VARIANTS if name not in LEFT_OUT}
CASES |= {f"{x} fused": (x, ["--fuse-qkv"]) for x in (*FAMILIES, "biased") if x not in LEFT_OUT}
CASES |= {kind: (kind, []) for kind in WITH_VISION}
CASES["qwen3 next"] = ("qwen3 next", ["--no-nextn"])  # As its files were at first.
CASES["split"] = ("llama3 rotary", ["--split-max-tensors=7"])
CASES["split after the settings"] = ("qwen2", ["--split-max-tensors=9", "--no-tensor-first-split"])


def reference_for(case):
    changes = CONVERTIBLE.get(variant := CASES[case][0], {})
    if variant in WITH_VISION:
        return made_with_vision(variant, **changes)
    return made_from(VARIANTS[variant], **changes)


def add_prediction_layer(folder, layer, stem, projection, *norms):
    """Some models ship with one, which the converter appends to the layers."""
    path, width = folder / "model.safetensors", tiny.SHAPE["hidden_size"]
    tensors = tiny.read_tensors(path)
    last = {name.partition("layers.3.")[2]: x for name, x in tensors.items() if "layers.3." in name}
    tensors |= {f"{layer}.{name}": tensor.clone() for name, tensor in last.items()}
    tensors |= {f"{stem}.{name}.weight": torch.ones(width) for name in norms}
    save_file(tensors | {f"{stem}.{projection}.weight": torch.ones(width, 2 * width)}, path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("converted"), []
    for case, (_, options) in CASES.items():
        folder = tiny.save(reference_for(case), root / case)
        # Gemma 3's embedding is cut to the tokenizer's size.
        (tokenizer := tiny.tokenizer()).add_tokens(["spare"])
        tokenizer.save_pretrained(folder)
        if case.startswith("granite 4"):  # The converter knows only the name in IBM's configs.
            tiny.edit_json(folder / "config.json", layer_types=["attention"] * 4)
        if case.startswith("gemma 4 unified"):  # And only the multimodal one in Google's.
            names = ["Gemma4UnifiedForConditionalGeneration"]
            tiny.edit_json(folder / "config.json", architectures=names)
        if case.startswith(("qwen3.5", "qwen3 next")):
            norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
            add_prediction_layer(folder, "mtp.layers.0", "mtp", "fc", *norms)
            tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        if case.startswith("glm 4 moe"):
            layer = "model.layers.4"
            add_prediction_layer(folder, layer, layer, "eh_proj", "enorm", "hnorm")
        if case == "qwen3_vl_moe":  # As they were published.
            tensors = tiny.read_tensors(path := folder / "model.safetensors")
            turned = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
            save_file(tensors | turned, path)
        commands.append([str(folder), "--outtype=f32", f"--outfile={folder}/m.gguf", *options])
    subprocess.run([sys.executable, "-c", DRIVER, json.dumps(commands)], cwd=SOURCE, check=True)
    return root


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_matches_transformers(root, case):
    files = sorted((root / case).glob("*.gguf"))
    assert (len(files) > 1) == case.startswith("split")
    target = tiny.native(files[-1])
    assert_matches(target, reference_for(case))
    assert target.identity.matches(tiny.native(root / case).identity.record())


def test_qwen3_next_as_the_converter_first_wrote_it(root, tmp_path):
    """With q, k, v and z as transformers has them."""
    made, old = reference_for("qwen3 next"), gguf.GGUFReader(root / "qwen3 next/m.gguf")
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "qwen3next")
    for key, field in old.fields.items():
        if key.startswith("qwen3next."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in old.tensors:
        if ".attn_qkv." in tensor.name:
            net = made.model.layers[int(tensor.name.split(".")[1])].linear_attn
            name = tensor.name.replace("attn_qkv", "ssm_in")
            writer.add_tensor(name, net.in_proj_qkvz.weight.detach().numpy())
        elif ".attn_gate." not in tensor.name:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_matches(tiny.native(path), made)


def rounded_gelu(x):
    """llama.cpp's CPU code looks GELU up in a table of float16 values."""
    return torch.nn.functional.gelu(x.half().float(), approximate="tanh").half().float()


@needs_llama_cpp
@pytest.mark.parametrize("case", [x for x in (*FAMILIES, *WITH_VISION) if x not in NOT_COMPARED])
def test_llama_cpp_gives_the_same_logits(root, case, tmp_path):
    """Where it departs from transformers, the comparison takes just that away."""
    path, text = root / case / "m.gguf", tiny.tokens(40)
    if case == "phi 3":  # It ignores the sliding window.
        text = text[: FAMILIES[case]["sliding_window"]]
    if case == "gpt-oss":  # It rounds the ends of YaRN's ramp, whatever the file says.
        fields = gguf.GGUFReader(path := shutil.copy(path, tmp_path), "r+").fields
        fields["gpt-oss.rope.scaling.yarn_truncate"].parts[-1][:] = True
    target = tiny.native(path)
    ours, _ = tiny.feed(target, target.new_cache(0), text)
    if case.startswith("gemma"):
        reference = reference_for(case)
        exact = tiny.logits_of(reference, text)
        for module in reference.modules():
            if "GELU" in type(module).__name__:
                module.forward = rounded_gelu
        ours += tiny.logits_of(reference, text) - exact
    if case.startswith("gemma 4") and not target.spec.logit_cap:  # It assumes the real models' cap.
        ours = 30 * np.tanh(ours / 30)
    np.testing.assert_allclose(ours, llama_cpp_logits(path, text), atol=1e-3)
