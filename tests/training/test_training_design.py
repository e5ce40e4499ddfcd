from dataclasses import replace
from types import SimpleNamespace

import pytest

from blockdraft.training.design import suited_settings
from blockdraft.training.recipe import Recipe


@pytest.mark.parametrize(
    ("hidden_size", "device", "asked", "expected"),
    [
        (512, "cpu", None, ("dflash2", 0, 0.002)),
        (576, "cpu", None, ("relay", 288, 0.0027)),
        (600, "cpu", None, ("relay", 288, 0.0027)),
        (960, "cpu", None, ("relay", 480, 0.0021)),
        (4096, "cpu", None, ("relay", 512, 0.002)),
        (576, "cpu", "dflash2", ("dflash2", 0, 0.002)),
        (512, "cpu", "relay", ("relay", 0, 0.002)),
        (4096, "cuda", None, ("dflash2", 0, 0.002)),
        (4096, "cuda", "relay", ("relay", 0, 0.002)),
    ],
)
def test_a_cpu_trains_a_narrow_relay_unless_the_model_is_tiny_or_a_design_is_chosen(
    model, hidden_size, device, asked, expected
):
    identity = replace(model.target.identity, hidden_size=hidden_size)
    target = SimpleNamespace(identity=identity, device=device)
    settings = suited_settings(SimpleNamespace(target=target, tokenizer=model.tokenizer), asked)
    recipe = Recipe().updated(settings)
    assert (recipe.arch, recipe.width, recipe.learning_rate) == expected
