"""Plant faults in a bundled drafter, and count those that the doctor names first.

    python -m benchmarks.tuning.faults --no-record

A drafter trained here records its settings. Without that record only experiment can tell.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.drafters.checkpoint import SIDE_FILE, DrafterCheckpoint
from blockdraft.evaluation.doctor.examination import examine
from blockdraft.text.messages import Conversation

FOREIGN = ["请用中文解释为什么天空是蓝色的。", "用中文写一首关于春天的诗。", "Почему небо голубое?"]


def faults(own):
    """The cause, changes to `dflash_config`, and changes to the top level."""
    taps = own["target_layer_ids"]
    yield None, {}, {}
    yield "taps", {"target_layer_ids": [tap + 1 for tap in taps]}, {}
    yield "taps", {"target_layer_ids": [tap - 1 for tap in taps]}, {}
    yield "taps", {"target_layer_ids": taps[::-1]}, {}
    yield "rotary_base", {}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}
    yield "rotary_base", {}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    yield "mask_id", {"mask_token_id": 0}, {}
    yield "mask_id", {"mask_token_id": 1000}, {}
    yield "embedding_scale", {"input_embedding_scale": 24}, {}
    yield "causality", {}, {"is_causal": True}
    yield "context_length", {}, {"use_sliding_window": False}
    yield "domain", {}, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--no-record", action="store_true", help="as in a published drafter")
    options = parser.parse_args()
    model = Model.load(options.model, Placement("native"))
    bundled, right = model.find_drafter("auto"), []
    original = bundled.fields.values
    side = bundled.side.values | ({"trained_as": None} if options.no_record else {})
    for cause, own, changes in faults(original["dflash_config"]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(shutil.copytree(bundled.folder, Path(name) / "drafter"))
            config = original | changes | {"dflash_config": original["dflash_config"] | own}
            (folder / "config.json").write_text(json.dumps(config))
            (folder / SIDE_FILE).write_text(json.dumps(side))
            texts = FOREIGN if cause == "domain" else []
            prompts = [Conversation([{"role": "user", "content": x}]) for x in texts]
            started = time.monotonic()
            diagnosis = examine(model, DrafterCheckpoint(folder), prompts, None)
        found = [finding.cause for finding in diagnosis.findings]
        if cause:
            right.append(found[:1] == [cause])
        seconds, planted = time.monotonic() - started, f"{cause or 'intact'} {own | changes}"
        print(f"{planted}: tau {diagnosis.tau:.2f}, {found}, {seconds:.0f} s", flush=True)
    print(f"named first in {sum(right)} of {len(right)} faults")


if __name__ == "__main__":
    main()
