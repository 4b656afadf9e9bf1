"""Reads a checkpoint's tensors, and notices damaged bytes, which torch would load as they are.

Each part of a tensor is a zip archive of its own, so it has had a CRC-32 in every release.
"""

import io
import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.futures import Future


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._folder, self._index = folder, index
        _check_index(index)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:  # one by one, so that the second read comes from the page cache
            self.checked(item.storage_index)
            super().read_data(replace(plan, items=[item]), planner).wait()
        return super().read_data(replace(plan, items=[]), planner)

    def checked(self, part: MetadataIndex) -> io.BytesIO:
        place = self._index.storage_data[part]
        with (self._folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            content = io.BytesIO(file.read(place.length))
        if not _is_intact(content):
            raise ValueError(f"{place.relative_path} is damaged: {part.fqn} fails its checksum")
        content.seek(0)
        return content


def _is_intact(content: io.BytesIO) -> bool:
    try:
        with zipfile.ZipFile(content) as archive:
            records = archive.infolist()
            # torch leaves a tensor unfilled if one flipped bit marks its record as a folder.
            if any(record.external_attr for record in records):
                return False
            # All are 0 after `torch.serialization.set_crc32_options(False)`.
            return not any(record.CRC for record in records) or archive.testzip() is None
    except Exception:  # of many kinds, and none from the disk
        return False


def _check_index(index: dcp.Metadata) -> None:
    """The index has no checksum, and torch would leave a gap in a tensor unfilled."""
    places = {(place.relative_path, place.offset) for place in index.storage_data.values()}
    if len(places) < len(index.storage_data):
        raise ValueError("two parts are at one place")
    for name, tensor in index.state_dict_metadata.items():
        assert isinstance(tensor, dcp.TensorStorageMetadata)
        chunks = {chunk.offsets: chunk.sizes for chunk in tensor.chunks}
        flush = all(
            {size, *(at[d] for at in chunks)} == {0, *(at[d] + n[d] for at, n in chunks.items())}
            for d, size in enumerate(tensor.size)
        )
        if not flush or sum(map(math.prod, chunks.values())) != math.prod(tensor.size):
            raise ValueError(f"the parts of {name} do not make it up")
