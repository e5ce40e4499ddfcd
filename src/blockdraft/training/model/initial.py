"""The weights from which a new drafter starts.

The next token depends most on the anchor and on the newest features. A block reaches both only
through attention and convolution, so those start out pointing at them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from blockdraft.backends.pytorch.model import Attention, Convolved
from blockdraft.training.data.corpus import Example
from blockdraft.training.model.student import Student

_OUTPUT_SCALE = 0.1  # Of the projections that write to the residual stream.
_FINAL_GAIN = 0.4  # Keeps the first, random logits flat.
_SHARPNESS = 1.5  # The gain of the query and key norms.
_CONSTANT_SIZE = 4.0  # Of a query's or key's constant part; the random part's is 1.
_PREVIOUS_SLOT_SHARE = 0.5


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
    fused = [student.hidden_norm(student.fc(student.scaled_features(x))) for x in examples]
    context = torch.cat(fused).mean(dim=0)
    first = student.blocks[0]
    mask = first.input_layernorm(student.embed(student.config.mask_token))
    # Slot 1 stands two positions after the newest context token.
    look_back(first.self_attn, mask, context, student.angles(torch.tensor(-2)))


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
