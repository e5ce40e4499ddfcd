"""What the default relay drafter costs to train, on random features of a model's size.

python -m benchmarks.speed.training
"""

from statistics import median

from benchmarks import tables
from benchmarks.speed.shapes import RELAY, random_tensors
from blockdraft.drafters.config import DrafterConfig
from blockdraft.formats.fields import Fields
from blockdraft.models.identity import Identity
from blockdraft.system import default_threads
from blockdraft.training import planning, trial
from blockdraft.training.design import drafter_config

HIDDEN_SIZES = {"SmolLM3-3B": 2048, "An 8B with hidden size 4,096": 4096}


class RandomTables:
    vocab_size = 16_384  # A step reads no more, whatever the model has.

    def __init__(self, hidden_size):
        sizes = {"vocab_size": self.vocab_size, "hidden_size": hidden_size, "head_dim": 128}
        rest = {"layers": 36, "max_positions": 4096, "eos_tokens": frozenset()}
        self.identity = Identity("random", "", "", **sizes, **rest)
        table = random_tensors({"table": (self.vocab_size, hidden_size)})["table"]
        self.embedding_rows = self.head_rows = table.__getitem__


def main():
    tables.header("Model", "Drafter's parameters", "Training on 1M anchors")
    for name, hidden_size in HIDDEN_SIZES.items():
        target = RandomTables(hidden_size)
        config = DrafterConfig.read(Fields(drafter_config(RELAY, target.identity, 0), name))
        rate = median(
            trial.anchors_per_second(target, config, RELAY, default_threads(), 1) for _ in range(3)
        )
        tables.row(name, f"{planning._parameters(config) / 1e6:.1f}M", f"{1e6 / rate / 60:.0f} min")


if __name__ == "__main__":
    main()
