"""How torch.distributed.checkpoint learns which part a rank holds, and writes it in little memory.

Left alone, it derives the part from a DTensor's placements. Where FSDP cuts what --tp has left, and
the rows do not divide evenly, that is not the part which FSDP has given the rank.
"""

import math
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from infra.dist import dtensors

_FILE_BYTES = 2**29


def _own_chunks(x: Tensor) -> list[dcp.ChunkStorageMetadata]:
    """An empty part is left out: it would pass for a replica of the one that begins there."""
    own = dtensors.local(x)
    if x.numel() and not own.numel():
        return []
    return [dcp.ChunkStorageMetadata(torch.Size(dtensors.corner(x)), own.shape)]


class SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(x.dtype), x.shape),
            )
            for name, x in self.state_dict.items()
            for chunk in _own_chunks(x)
        ]
        return dcp.SavePlan(items, planner_data=self.mappings)


class LoadPlanner(dcp.DefaultLoadPlanner):
    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, x in self.state_dict.items():
            stored = self.metadata.state_dict_metadata.get(name)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != x.shape:
                raise ValueError(f"it has no {name} of shape {list(x.shape)}")
            for chunk in _own_chunks(x):
                items += create_read_items_for_chunk_list(name, stored, [chunk])
        return dcp.LoadPlan(items)


class Writer(dcp.FileSystemWriter):
    """Writes files of bounded size, since torch holds a host copy of all that is in an open one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or the copies are pinned, and cached

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for number, items in enumerate(_files(plan.items)):
            name = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            part = replace(plan, items=items, storage_data=name)
            try:
                results += super().write_data(part, planner).wait()
            except RuntimeError as error:  # torch.save hides the cause, where no other rank sees it
                if isinstance(error.__context__, OSError | KeyboardInterrupt):
                    raise error.__context__ from None
                raise
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done


def _files(items: list[WriteItem]) -> list[list[WriteItem]]:
    """A tensor that is over the limit gets a file of its own."""
    files: list[list[WriteItem]] = []
    used = math.inf
    for item in items:
        assert item.tensor_data is not None
        size = math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
        if used + size > _FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(item)
        used += size
    return files
