import shutil

import tiny

from blockdraft import LLM


def test_a_token_that_the_model_suppresses_is_never_written(folder, tmp_path):
    usual = LLM(folder, "none", threads=1).generate("Hi", max_tokens=9).token_ids
    shutil.copytree(folder, copy := tmp_path / "model")
    tiny.edit_json(copy / "generation_config.json", suppress_tokens=usual)
    llm = LLM(copy, "lookup", threads=1)
    for options in ({}, {"temperature": 1, "seed": 0, "logit_bias": {usual[0]: 100}}):
        assert not {*llm.generate("Hi", max_tokens=9, **options).token_ids} & {*usual}
