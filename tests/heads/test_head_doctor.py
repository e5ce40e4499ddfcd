"""`doctor` on a model's own head."""

import json

import pytest
from heads.tiny_heads import mtp_for


@pytest.mark.parametrize("drafter", ["auto", "head"])
def test_a_head_that_is_never_accepted_is_named(cli, tmp_path, drafter):
    model = mtp_for("qwen3.5").save(tmp_path)
    status, out, notes = cli(
        "doctor", "--model", model, f"--drafter={drafter}", "--threads=1", "--json"
    )
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["cause"]) == (1, "never_accepted")
    assert "the prediction head" in finding["evidence"]
    assert "drafting with" not in notes  # It would leave out any trained drafter.
