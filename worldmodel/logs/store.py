"""Encoded rows in a memory-mapped file, for logs that memory cannot hold."""

import mmap
import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldmodel.progress import track

BLOCK_CELLS = 2**22
PAGE, MOST_PAGES = 2**21, 64
"""The system may map this many bytes for one that is read. No more pages stay mapped at once."""


class Store:
    """`rows` [N, F] is read through `gather`. The file has no name, and goes with the process."""

    def __init__(self, columns: Iterable[NDArray], n: int) -> None:
        """From each column [N] in turn, so that the table is never in memory, in any row order."""
        with tempfile.TemporaryFile() as by_column, tempfile.TemporaryFile() as by_row:
            width = 0
            for column in columns:
                by_column.write(np.ascontiguousarray(column, np.float32).data)
                width += 1
            for start in track(range(0, n, size := BLOCK_CELLS // width), "store", leave=False):
                block = np.empty((width, min(size, n - start)), np.float32)
                for i, part in enumerate(block):
                    by_column.seek((i * n + start) * block.itemsize)
                    by_column.readinto(part.data)
                by_row.write(torch.from_numpy(block).T.contiguous().numpy().data)
            by_row.flush()
            self._mapped = mmap.mmap(by_row.fileno(), 0)
        self.rows = torch.frombuffer(self._mapped, dtype=torch.float32).view(n, width)

    def gather(self, index: Tensor) -> Tensor:
        """A copy of these rows. The pages that held them are let go."""
        device, index = index.device, index.cpu()
        page = index * self.rows[0].nbytes // PAGE
        turn = (page.diff(prepend=page[:1]) != 0).cumsum(0) // MOST_PAGES
        sizes = turn.bincount().tolist()
        copy = self.rows.new_empty(len(index), self.rows.shape[1])
        for some, part in zip(index.split(sizes), copy.split(sizes), strict=True):
            torch.index_select(self.rows, 0, some, out=part)
            if hasattr(mmap, "MADV_DONTNEED"):
                self._mapped.madvise(mmap.MADV_DONTNEED)
        return copy.to(device)
