"""For scripts that run under torchrun. It needs no pytest, so that it also runs in the other environments."""

import os

import torch.distributed as dist


def exit_together():
    """End every rank without shutting the interpreter down, during which gloo may abort a Trainer's process."""
    dist.barrier()
    os._exit(0)
