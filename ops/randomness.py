"""Random streams that follow from the seed and a place in the run, so that no rank has state to store."""

import hashlib

import torch


def seed_everything(seed: int, *place: int | str) -> None:
    """Seed the CPU's and the device's generators for one place, such as a step, a micro-batch and a rank."""
    digest = hashlib.blake2b(repr((seed, *place)).encode(), digest_size=8).digest()
    torch.manual_seed(int.from_bytes(digest, "little") >> 1)
