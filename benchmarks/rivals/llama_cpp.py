"""llama.cpp as a baseline: a SmolLM2 checkpoint as GGUF, behind llama-server."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np

from blockdraft.drafters.export.llama_cpp import add_tokenizer, finish
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.text.tokenizer import Tokenizer


def write_gguf(folder, path):
    checkpoint = TargetCheckpoint(str(folder), folder)
    config, writer = checkpoint.decoder, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(checkpoint.identity.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(json.loads((folder / "config.json").read_text())["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    add_tokenizer(writer, Tokenizer.load(folder), config.vocab_size)
    writer.add_tokenizer_pre("smollm")
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, shape in checkpoint.tensors.shapes.items():
        tensor = checkpoint.tensors.floats(name)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            tensor = tensor.reshape(-1, 2, config.head_dim // 2, shape[1]).swapaxes(1, 2)
        tensor = tensor.reshape(shape).astype(np.float16 if len(shape) == 2 else np.float32)
        writer.add_tensor(names.get_name(name, [".weight"]), tensor)
    finish(writer)


def quantized(binaries, path, kind):
    """The F16 file at `path` in another of llama.cpp's types."""
    if kind == "F16":
        return path
    out = path.with_name(f"{kind}.gguf")
    subprocess.run([binaries / "llama-quantize", path, out, kind], check=True, capture_output=True)
    return out


def complete(url, prompt, max_tokens, **more):
    """A greedy completion, with llama-server's own timings."""
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False}
    return json.load(post(f"{url}/completion", body | {"top_k": 1} | more))


@contextmanager
def serving(*command):
    """Run a server that takes --port and answers /health; yields its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"{command[0]} did not start")
            yield url, process
        finally:
            process.kill()


def post(url, body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.urlopen(request, timeout=600)
