"""Tiny drafters' configs, and their draft logits here and in the authors' package."""

import json

import dflash.model as authors
import numpy as np
import tiny
import torch

from blockdraft.drafters.checkpoint import DrafterCheckpoint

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


def drafter_of(model, path, paper=False):
    checkpoint = DrafterCheckpoint(path)
    return model.drafting.drafter(checkpoint.as_in_paper() if paper else checkpoint)


def draft_of(model, path, paper=True, depth=None, text=TEXT):
    """The draft after `text`, whose features arrive in two parts."""
    drafter = drafter_of(model, path, paper)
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
