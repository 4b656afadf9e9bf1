"""Lay the ranks out as --replicate and --tp say, each on its own device."""

from typing import Any

import torch

from infra.dist.ranks import ParallelArgs, join, local_rank, require_same, world
from infra.errors import require
from infra.flags import spell


def arrange(args: ParallelArgs, device: torch.device, flags: dict[str, Any]) -> None:
    """Take this rank's device, and lay the ranks out as the flags say."""
    join()
    needed = args.replicate * args.tp
    given = [f"--{k} {n}" for k, n in (("replicate", args.replicate), ("tp", args.tp)) if n > 1]
    require(
        world.size % needed == 0,
        f"{' with '.join(given)} needs a multiple of {needed} ranks, not {world.size}; "
        f"start the script with torchrun --nproc-per-node {needed}",
    )
    if world.group is None:
        return
    spelled = {spell(name): repr(value) for name, value in flags.items()}
    require_same(spelled, "start all nodes with the same flags")
    if device.type == "cuda" and world.watchdog:  # whoever made the group has chosen the devices
        _take_gpu(device)
    from infra.dist.fsdp import check_flags, make_mesh  # takes a second to import

    check_flags(flags)
    world.layout, world.mesh = args, make_mesh(device.type, args.replicate, args.tp)


def _take_gpu(device: torch.device) -> None:
    require(
        device.index is None,
        f"--device {device} would put every rank on one GPU; leave it out, and choose the GPUs "
        "with CUDA_VISIBLE_DEVICES",
    )
    gpus = torch.cuda.device_count()
    require(
        local_rank() < gpus,
        f"torchrun started more ranks on a node than its {gpus} GPUs; use --nproc-per-node {gpus}",
    )
    torch.cuda.set_device(local_rank())
