"""The paper's design: a block of mask tokens, all guessed in one pass."""

from blockdraft.drafters.design import Design


class DFlash(Design):
    name = "dflash"
    architectures = ("DFlashDraftModel",)
