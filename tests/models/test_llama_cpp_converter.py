"""Each family, converted by llama.cpp's own converter, against transformers.

Set LLAMA_CPP_SOURCE to a checkout of llama.cpp, or to what scripts/fetch-llama-cpp prints.
"""

import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from variants import FAMILIES, VARIANTS, assert_matches, made_from

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="set LLAMA_CPP_SOURCE to llama.cpp's source")

# One process, because importing it is slow and it brings its own `gguf`. It knows only the
# vocabularies of real models, so that step is skipped.
DRIVER = """
import json, sys
import convert_hf_to_gguf as converter
from conversion.base import ModelBase, TextModel

TextModel.prepare_metadata = ModelBase.prepare_metadata
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    converter.main()
"""
# The converter drops what a real model of the family never has, or what llama.cpp cannot run.
FULL = {"use_sliding_window": False, "sliding_window": None}
CONVERTIBLE = {
    **dict.fromkeys(("qwen2", "qwen3", "smollm3"), FULL),
    "mistral": {"sliding_window": None},
    "granite 4": {"intermediate_size": 61, "mamba_d_head": 24},
    "gemma 3": {"layer_types": None, "num_hidden_layers": 7},
}
LEFT_OUT = (
    "ministral",
    "granite 4 unrotated",
    "gemma 2 scaled",
    "qwen3 moe in places",
    "lfm2 biased",
)
CASES = {name: (name, []) for name in VARIANTS if name not in LEFT_OUT}
CASES |= {f"{x} fused": (x, ["--fuse-qkv"]) for x in (*FAMILIES, "biased") if x not in LEFT_OUT}
CASES["split"] = ("llama3 rotary", ["--split-max-tensors=7"])
CASES["split after the settings"] = ("qwen2", ["--split-max-tensors=9", "--no-tensor-first-split"])


def reference_for(case):
    variant = CASES[case][0]
    return made_from(VARIANTS[variant], **CONVERTIBLE.get(variant, {}))


def add_prediction_layer(folder):
    """Qwen3.5 ships with one, which the converter appends to the layers."""
    tensors, width = load_file(path := folder / "model.safetensors"), tiny.SHAPE["hidden_size"]
    last = {name.partition("layers.3.")[2]: x for name, x in tensors.items() if "layers.3." in name}
    tensors |= {f"mtp.layers.0.{name}": tensor.clone() for name, tensor in last.items()}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors |= {f"mtp.{name}.weight": torch.ones(width) for name in norms}
    save_file(tensors | {"mtp.fc.weight": torch.ones(width, 2 * width)}, path)
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)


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
        if case.startswith("qwen3.5"):
            add_prediction_layer(folder)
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
