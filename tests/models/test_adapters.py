"""A PEFT adapter gives the fine-tune's answer, or is refused by name: never the base's."""

import peft
import pytest
import safetensors.torch
import tiny
import torch
from variants import VARIANTS, assert_matches, made_from

from blockdraft import LLM, BlockdraftError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
USUAL = {"target_modules": ["q_proj", "v_proj", "down_proj"], "r": 4, "lora_alpha": 6}
TABLES = ["embed_tokens", "lm_head"]
# The base, and the adapter's settings.
LORAS = {
    "usual": ("llama", {}),
    "every layer": ("qwen3", {"target_modules": "all-linear"}),
    "fused modules": ("phi 3", {"target_modules": "all-linear"}),
    "rank-stabilised": ("llama", {"use_rslora": True}),
    "patterns": (
        "llama",
        {
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"^model.layers.1.*q_proj": 9, "v_proj": 1},
        },
    ),
    "some layers": ("llama", {"layers_to_transform": [1, 3]}),
    "all biases": ("biased", {"bias": "all"}),
    "its own biases": ("biased", {"bias": "lora_only"}),
    "saved norms": ("qwen3", {"modules_to_save": ["norm", "input_layernorm"]}),
    **{
        f"{key} {'+'.join(tables)} of {base}{', kept tied' * tying}": (
            base,
            {key: tables + ["q_proj"] * (key == "target_modules"), "ensure_weight_tying": tying},
        )
        for base, tying in (("llama", False), ("tied", False), ("tied", True))
        for key in ("target_modules", "modules_to_save")
        for tables in (TABLES[:1], TABLES[1:], TABLES)
    },
}
OTHERS = {
    "use_dora": peft.LoraConfig(**USUAL, use_dora=True),
    "lora_bias": peft.LoraConfig(**USUAL, lora_bias=True),
    "init_lora_weights pissa": peft.LoraConfig(**USUAL, init_lora_weights="pissa"),
    "trainable_token_indices": peft.LoraConfig(**USUAL, trainable_token_indices=list(range(256))),
    "IA3": peft.IA3Config(task_type="CAUSAL_LM"),
    "PROMPT_TUNING": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "PREFIX_TUNING": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def save_tuned(base, config, root, beside):
    """Returns the adapter's folder, and the model as it was trained."""
    tiny.save(base, root / "base")
    base.name_or_path = base.config.name_or_path = str(root / "base")
    tuned = peft.get_peft_model(base, config)
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder := root / ("base" if beside else "adapter"))
    return folder, tuned.eval()


def answer(folder, backend):
    llm = LLM(folder, "none", backend=backend, threads=1)
    return llm.generate("Hello", raw=True, max_tokens=12).token_ids


def answer_of(tuned):
    prompt = tiny.tokenizer()("Hello", return_tensors="pt").input_ids
    return tuned.generate(input_ids=prompt, max_new_tokens=12)[0, 5:].tolist()


@pytest.mark.parametrize("case", LORAS)
def test_plain_lora_is_merged(case, tmp_path):
    base, settings = LORAS[case]
    config = peft.LoraConfig(**USUAL | settings, task_type="CAUSAL_LM")
    folder, tuned = save_tuned(made_from(VARIANTS[base]), config, tmp_path, beside=False)
    assert_matches(tiny.native(folder), tuned)
    assert answer(folder, "torch") == answer_of(tuned) != answer(tmp_path / "base", "native")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_adapter_beside_its_base_is_applied(backend, tmp_path):
    bare = answer_of(base := tiny.model())
    folder, tuned = save_tuned(base, peft.LoraConfig(**USUAL), tmp_path, beside=True)
    assert answer(folder, backend) == answer_of(tuned) != bare


def test_a_copy_of_the_config_does_not_make_an_adapter_a_whole_model(tmp_path):
    folder, tuned = save_tuned(tiny.model(), peft.LoraConfig(**USUAL), tmp_path, beside=False)
    tuned.config.save_pretrained(folder)
    assert_matches(tiny.native(folder), tuned)


def test_a_small_change_to_bfloat16_weights_is_not_rounded_away(tmp_path):
    base = tiny.model()
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16()
    config = peft.LoraConfig(**USUAL | {"lora_alpha": 0.1})
    folder, tuned = save_tuned(base, config, tmp_path, beside=False)
    text, target = tiny.tokens(40), tiny.native(folder)
    exact = tiny.logits_of(tuned.float(), text)
    error = tiny.feed(target, target.new_cache(0), text)[0] - exact
    with tuned.disable_adapter():
        assert error.std() < 0.2 * (tiny.logits_of(tuned, text) - exact).std()


def test_an_adapter_is_quantised_with_its_base_and_kept_apart_from_it(tmp_path):
    folder, tuned = save_tuned(tiny.model(), peft.LoraConfig(**USUAL), tmp_path, beside=False)
    text, target = tiny.tokens(40), tiny.native(folder, quantize="int8")
    exact = tiny.logits_of(tuned, text)
    assert (tiny.feed(target, target.new_cache(0), text)[0] - exact).std() < 0.06 * exact.std()
    assert target.identity.fingerprint != tiny.native(tmp_path / "base").identity.fingerprint


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("named", OTHERS)
def test_other_kinds_are_refused_by_name_or_run_in_pytorch(named, beside, tmp_path):
    bare = answer_of(base := made_from(VARIANTS["biased"]))
    folder, tuned = save_tuned(base, OTHERS[named], tmp_path, beside)
    with pytest.raises(BlockdraftError, match=named):
        answer(folder, "auto")
    if named in ("use_dora", "PROMPT_TUNING", "PREFIX_TUNING"):  # transformers cannot load them.
        with pytest.raises(BlockdraftError, match=named):
            answer(folder, "torch")
    else:
        assert answer(folder, "torch") == answer_of(tuned) != bare


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("fault", ["pickled", "another model's", "half missing", "no base"])
def test_an_adapter_that_cannot_be_applied_is_refused(backend, fault, tmp_path):
    folder, _ = save_tuned(tiny.model(), peft.LoraConfig(**USUAL), tmp_path, fault != "no base")
    tensors = tiny.read_tensors(path := folder / "adapter_model.safetensors")
    if fault == "pickled":
        torch.save(tensors, path.with_suffix(".bin"))
        path.unlink()
    elif fault == "no base":
        (tmp_path / "base").rename(tmp_path / "moved")
    elif fault == "half missing":
        safetensors.torch.save_file({k: v for k, v in tensors.items() if "lora_A" in k}, path)
    else:
        safetensors.torch.save_file({k.replace("layers", "h"): v for k, v in tensors.items()}, path)
    with pytest.raises(BlockdraftError, match=r"adapter|lora"):
        answer(folder, backend)
