"""Tiny random models, drafters and a tokenizer, written to folders as users would have them."""

import json

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

from blockdraft.api.source import Source
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import DrafterConfig
from blockdraft.engine.loop import Engine
from blockdraft.engine.protocols import Segment
from blockdraft.engine.tree import Tree
from blockdraft.formats.fields import Fields

SPECIALS = ["<|start|>", "<|end|>", "<|end2|>", "<|mask|>"]
START, EOS, EOS2, MASK = range(256, 260)
VOCAB = 261  # One row of padding, and a multiple of nothing.
TEMPLATE = (
    "{% if tools %}<|start|><tool_call> {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 77,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": START,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def tokenizer(template=TEMPLATE):
    """One token for each byte, so that every wide character is split."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", chat_template=template
    )


def model(family="llama", seed=0, **changes):
    settings = {key: value for key, value in (SHAPE | changes).items() if value is not ...}
    torch.manual_seed(seed)
    made = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    with torch.no_grad():
        for name, parameter in made.state_dict().items():
            # Norms and biases start out too tidy to show a mistake.
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    return made.eval()


def save(made, folder, **options):
    made.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def read_tensors(path):
    """`load_file` would map the file, which Windows then does not let a test replace."""
    return safetensors.torch.load(path.read_bytes())


def edit_json(path, **changes):
    values = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 10, "selector_top_k": 16}


def drafter_config(second=False, own=(), **changes):
    """In the older spelling of the published Qwen3-4B drafter."""
    return {
        "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "model_type": "qwen3",
        **{key: SHAPE[key] for key in ("vocab_size", "hidden_size", "max_position_embeddings")},
        "intermediate_size": 53,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 10,
        "rope_theta": 1000,
        "rope_scaling": None,
        "num_target_layers": SHAPE["num_hidden_layers"],
        "block_size": 6,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
        | (DFLASH2 if second else {})
        | dict(own),
    } | changes


def drafter_weights(config):
    random = np.random.default_rng(1)
    shapes = DrafterConfig.read(Fields(config, "a test")).shapes()
    return {
        name: np.float32(("norm" in name or "base" in name) + 0.2 * random.normal(size=shape))
        for name, shape in shapes.items()
    }


def save_random_drafter(folder, config, side=(), **tensors):
    weights = drafter_weights(config) | tensors
    save_drafter(folder, config, {k: v for k, v in weights.items() if v is not None}, dict(side))
    return folder


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def floats(array):
    return np.array(array.tolist(), np.float32)


def feed(target, cache, chain, taps=()):
    """Verify and commit a chain; returns its logits and features."""
    (output,) = target.verify([Segment(cache, Tree.chain(chain), len(chain))], taps)
    path = list(range(len(chain)))
    result = np.array(output.logits), output.features(path)
    cache.commit(path)
    return result


def native(path, threads=1, kernels=None, quantize=None):
    checkpoint = Source(path).checkpoint()
    return NativeTarget(
        checkpoint, Runtime(threads, kernels), Precision.choose(checkpoint, quantize)
    )


@torch.no_grad()
def logits_of(made, text):
    return made(torch.tensor([text])).logits[0].numpy()


def assert_same_bits(alone, crowded, context, forks, others):
    """A path through a tree, beside another sequence, against one token at a time."""
    prompt, tree = tokens(context), Tree(7)
    for token, back in enumerate(forks):
        tree.add(max(0, len(tree) - 1 - back), token)
    cache, plain = crowded.new_cache(0), alone.new_cache(0)
    for target, own, step in ((crowded, cache, 150), (alone, plain, 50)):
        for start in range(0, context, step):
            feed(target, own, prompt[start : start + step])
    stranger = Segment(crowded.new_cache(0), Tree.chain(tokens(others, 1)), 1)
    logits = crowded.verify([stranger, Segment(cache, tree, len(tree))], ())[1].logits.copy()
    assert np.isfinite(logits).all()

    path = [len(tree) - 1]
    while path[0]:
        path.insert(0, tree.parents[path[0]])
    for node in path:
        np.testing.assert_array_equal(logits[node], feed(alone, plain, [tree.tokens[node]])[0][0])
    cache.commit(path)
    np.testing.assert_array_equal(feed(crowded, cache, [5, 6])[0], feed(alone, plain, [5, 6])[0])


def run(target, proposer, *requests, prefixes=None):
    engine = Engine(target, proposer, prefixes)
    jobs = [engine.submit(request) for request in requests]
    while engine.jobs:
        engine.step()
    for job in jobs:
        if job.error:
            raise job.error
    return jobs[0] if len(jobs) == 1 else jobs
