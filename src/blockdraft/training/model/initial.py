"""The weights from which a new drafter starts.

The next token depends most on the anchor and on the newest features. A block reaches both only
through attention and convolution, so those start out pointing at them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from blockdraft.backends.pytorch.model import Attention, Convolved
from blockdraft.training.data.corpus import Example
from blockdraft.training.model.relay import RelayStudent
from blockdraft.training.model.student import Student

_OUTPUT_SCALE = 0.1  # Of the projections that write to the residual stream.
_FINAL_GAIN = 0.4  # Keeps the first, random logits flat.
_SHARPNESS = 1.5  # The gain of the query and key norms.
_CONSTANT_SIZE = 4.0  # Of a query's or key's constant part; the random part's is 1.
_PREVIOUS_SLOT_SHARE = 0.5
_SLOT_SIZE = 0.5
_RIDGE = 0.1  # A few thousand states show some directions as shorter than they are.


@torch.no_grad()
def randomise(student: Student) -> None:
    generator = torch.Generator().manual_seed(student.recipe.seed)
    for name, module in student.named_modules():
        if isinstance(module, nn.Linear):
            scale = _OUTPUT_SCALE if name.endswith(("o_proj", "down_proj")) else 1.0
            scale *= not name.endswith(("kernel_projection", "successor"))
            module.weight.normal_(std=module.in_features**-0.5, generator=generator).mul_(scale)
        elif isinstance(module, Convolved):
            module.base_kernel[:, 0] = 1
            module.base_kernel[0, 1] = _PREVIOUS_SLOT_SHARE
    student.norm.weight.fill_(_FINAL_GAIN)


@torch.no_grad()
def initialise(student: Student, examples: Sequence[Example]) -> None:
    randomise(student)
    if isinstance(student, RelayStudent):
        _initialise_relay(student, examples)
        return
    context = torch.cat([student.fuse(student.scaled_features(x)) for x in examples]).mean(dim=0)
    first = student.blocks[0]
    mask = first.input_layernorm(student.embed(student.config.mask_token))
    # Slot 1 stands two positions after the newest context token.
    look_back(first.self_attn, mask, context, student.angles(torch.tensor(-2)))


def _initialise_relay(student: RelayStudent, examples: Sequence[Example]) -> None:
    relay, hidden = student.relay, student.config.decoder.hidden_size
    generator = torch.Generator().manual_seed(student.recipe.seed + 1)
    relay.slots[hidden:].normal_(std=_SLOT_SIZE, generator=generator)
    relay.center.copy_(student.embedding.mean(dim=0, dtype=torch.float32))
    states = torch.cat([student.final_states(x)[x.prompt_length - 1 :] for x in examples])
    relay.head_proj.copy_(head_projection(student.head, states.float(), hidden))
    student.derive_tables()

    def fused(example: Example) -> Tensor:
        following = relay.embed(student.embed(torch.from_numpy(example.tokens[1:])))
        return student.fuse(student.scaled_features(example), following)

    context = torch.cat([fused(example) for example in examples]).mean(dim=0)
    look_back(student.blocks[0].self_attn, context, context, student.angles(torch.tensor(-1)))


def head_projection(head: Tensor, states: Tensor, width: int) -> Tensor:
    """[the target's width, `width`]: the directions of its final `states` that move logits most.

    Each is scaled by how far the states go along it, so a drafter's state of size 1 suits them all.
    """
    moments = (states.T @ states / len(states)).double()
    moments += _RIDGE * moments.diagonal().median() * torch.eye(len(moments))
    spread = torch.linalg.cholesky(moments)
    effects = spread.T @ (head.T @ head).double() @ spread
    directions: Tensor = spread @ torch.linalg.eigh(effects).eigenvectors[:, -width:]
    return directions.float()


def look_back(attention: Attention, query_input: Tensor, key_input: Tensor, turn: Tensor) -> None:
    """Make half of the heads prefer recent context.

    Equal constants in queries and keys score by rotary distance alone, and highest where it is
    zero. Without biases, a constant has to come from the mean direction of each input.
    """
    half = attention.head_dim // 2
    fast = (torch.arange(half) < half / 2).repeat(2) * _CONSTANT_SIZE
    key = torch.cat([torch.ones(half), torch.zeros(half)]) * fast
    for projection, constant, mean in [
        (attention.q_proj, turn * fast, query_input),
        (attention.k_proj, key, key_input),
    ]:
        heads = projection.weight.unflatten(0, (-1, attention.head_dim))
        heads[: (len(heads) + 1) // 2] += torch.outer(constant, mean / mean.square().sum())
    attention.q_norm.weight.fill_(_SHARPNESS)
    attention.k_norm.weight.fill_(_SHARPNESS)
