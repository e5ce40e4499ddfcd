"""Files and repositories, read without PyTorch and without knowing any model."""
