"""One reader of prompt files, for `generate`, `bench` and `train`."""
