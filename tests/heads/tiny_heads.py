"""Tiny prediction heads, as transformers computes them and as each layout stores them."""

import re
import zlib

import numpy as np
import tiny
import torch
import transformers
from formats.test_ollama import ollamas_tensors, save_as_ollama
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer
from variants import ALTERNATING, VARIANTS, made_from

from blockdraft.api.drafting import Drafting
from blockdraft.engine.propose.roster import Roster
from blockdraft.engine.propose.sources.head import HeadSource
from blockdraft.engine.request import Request
from blockdraft.text.tokenizer import Tokenizer

QWENS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
QWENS |= {"post_norm": "norm", "mtp_block": "layers.0"}
GLMS = {"post_norm.": "shared_head.norm.", "mtp_block.": ""}


def scrambled(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            torch.manual_seed(zlib.crc32(name.encode()))  # No tensor depends on which others exist.
            tensor.normal_(float(tensor.ndim == 1), 0.2)
    return module.eval()


class Mtp:
    def __init__(self, made):
        last, self.made = made.model.layers[-1], made
        self.embedding, index = made.model.embed_tokens, len(made.model.layers) - 1
        self.layer = scrambled(MtpLayer(made.config, type(last), type(made.model.norm), index))

    def outputs(self, tokens, states):
        """For rows that start at the text's second token."""
        model, positions = self.made.model, torch.arange(1, len(tokens) + 1)[None]
        embeddings = self.embedding(torch.tensor([tokens]))
        has_axes = self.made.config.model_type.startswith("qwen3_5")
        angles = model.rotary_emb(embeddings, positions.expand(3, 1, -1) if has_axes else positions)
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        return self.layer(embeddings, states, angles, mask, positions, None)

    @torch.no_grad()
    def logits(self, text, path):
        states = self.made.model(torch.tensor([text[:-1]])).last_hidden_state
        for depth in range(len(path)):
            output = self.outputs([*text[1:-1], *path[: depth + 1]], states)[:, -1:]
            states = torch.cat([states, output], dim=1)
        return self.made.lm_head(output)[0, 0].numpy()

    def tensors(self):
        """As published, with a matrix for each expert."""
        tensors = {}
        for name, tensor in self.layer.state_dict().items():
            if self.made.config.model_type == "glm4_moe":
                name = "model.layers.4." + re.sub(r"^\w+\.", lambda x: GLMS.get(x[0], x[0]), name)
            else:
                name = "mtp." + re.sub(r"^\w+", lambda x: QWENS[x[0]], name)
            if experts := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
                kinds = experts[2].split("_")
                for number, expert in enumerate(tensor):
                    for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                        tensors[f"{experts[1]}.{number}.{kind}_proj.weight"] = matrix.clone()
            else:
                tensors[name] = tensor
        return tensors

    def save(self, folder, **changes):
        """With its model. A tensor of None is left out."""
        path = tiny.save(self.made, folder) / "model.safetensors"
        tensors = tiny.read_tensors(path) | self.tensors() | changes
        save_file({k: x.clone() for k, x in tensors.items() if x is not None}, path)
        return folder

    def save_as_ollama(self, path, case):
        """Its converter treats the layer as any other, but for the experts. The rest is raw."""
        experts = {k: x.numpy() for k, x in self.tensors().items() if ".experts." in k}
        outside = {k: x.numpy() for k, x in self.tensors().items() if ".layers." not in k}
        layer = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([self.layer.mtp_block])})
        named = ollamas_tensors(layer, "qwen35").items()
        own = {name.replace("blk.", "mtp.layers."): x for name, x in named if "_exps" not in name}
        return save_as_ollama(path, case, self.made, **experts, **outside, **own)[0]


class Assistant:
    def __init__(self, made, *, clusters):
        self.made, settings = made, tiny.SHAPE | VARIANTS["gemma 4 moe"]
        for key in ("family", "enable_moe_block", "attention_k_eq_v"):
            del settings[key]
        settings |= {"hidden_size": 20, "intermediate_size": 31, "vocab_size_per_layer_input": 0}
        settings |= {"layer_types": [ALTERNATING[0]] * 3 + [ALTERNATING[1]]}
        settings |= {"attention_k_eq_v": made.config.attention_k_eq_v}
        config = transformers.Gemma4AssistantConfig(
            text_config=transformers.AutoConfig.for_model("gemma4_text", **settings),
            backbone_hidden_size=made.config.hidden_size,
            use_ordered_embeddings=clusters,
            num_centroids=29,
            centroid_intermediate_top_k=4,
        )
        self.network = scrambled(transformers.Gemma4AssistantForCausalLM(config))
        if clusters:
            self.network.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB))

    @torch.no_grad()
    def logits(self, text, path):
        model, window = self.made.model, self.made.config.sliding_window
        read = model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared, state = dict(read.shared_kv_states), read.last_hidden_state[:, -1:]
        shared[ALTERNATING[0]] = [x[:, :, -window:] for x in shared[ALTERNATING[0]]]
        for token in path:
            output = self.network(
                inputs_embeds=torch.cat([model.embed_tokens(torch.tensor([[token]])), state], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=shared,
            )
            state = output.last_hidden_state
        return output.logits[0, 0].numpy()

    def save(self, folder):
        self.network.save_pretrained(folder)
        return folder


def mtp_for(variant, **changes):
    return Mtp(made_from(VARIANTS[variant], **changes))


def drafting_for(path):
    return Drafting(tiny.native(path), Tokenizer.adopt(tiny.tokenizer()))


class Explorer(Roster):
    """Has a head follow right and wrong branches in turn, and notes what it says of each."""

    def __init__(self, head, texts, *others):
        super().__init__([*others, HeadSource(head)])
        self._texts, self.notes, self._steps = texts, [], 0

    def propose(self, jobs, max_rows):
        self._steps += 1
        trees, right = super().propose(jobs, max_rows), {}
        for number, (job, tree) in enumerate(zip(jobs, trees, strict=True)):
            text = next(x for x in self._texts if x[: len(job.tokens)] == job.tokens)
            accepted = min((self._steps + number) % 4, job.max_depth)
            right[job] = tuple(text[len(job.tokens) - 1 :][: accepted + 1])
            for depth in range(min(accepted + 1, job.max_depth)):
                token = text[len(job.tokens) + depth]
                tree.add(depth, (token + (depth == accepted)) % tiny.VOCAB)
        for depth in range(1, 5):
            paths = {job: x[:depth] for job, x in right.items() if job.max_depth and x[depth - 1 :]}
            wrong = {job: (*x[:-1], int(not x[-1])) for job, x in paths.items() if depth > 1}
            # After the wrong branch, the next depth has to go back to the right one.
            for asked in filter(None, (paths, wrong)):
                for job, candidates in self.sources[-1].guess(asked).items():
                    self.notes.append((job.tokens.copy(), asked[job], *candidates))
        return trees


def explored(target, head, *prompts, tokens=12, prefixes=None, others=()):
    """Notes of a text, a path, and the head's tokens and logits."""
    requests = [Request(prompt, tokens) for prompt in prompts]
    texts = [tiny.run(target, None, request).tokens for request in requests]
    tiny.run(target, explorer := Explorer(head, texts, *others), *requests, prefixes=prefixes)
    assert {len(path) for _, path, *_ in explorer.notes} == {1, 2, 3, 4}
    return explorer.notes


def assert_as_in(oracle, notes, tolerance=1e-3):
    for text, path, tokens, logits in notes:
        expected = oracle(text, path)
        np.testing.assert_allclose(logits, expected[tokens], atol=tolerance)
        np.testing.assert_allclose(np.sort(logits), np.sort(expected)[-24:], atol=tolerance)
