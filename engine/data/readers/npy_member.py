"""Random access to one array of an .npz archive, compressed or not, without loading the array."""

import math
import struct
import zlib
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from engine.errors import InputError

BLOCK_BYTES = 1 << 20
MAX_SNAPSHOT_COUNT = 2048  # of the decompressor; each takes about 100 kB
INPUT_BYTES = 1 << 16


class NpyMember:
    """The header of the array `key` in `archive`, and reads of its data by byte range."""

    def __init__(self, path: Path, archive: ZipFile, key: str) -> None:
        self.path = path
        self.key = key
        self.info = archive.getinfo(f"{key}.npy")
        with archive.open(self.info) as stream:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            self.shape, self.is_fortran_order, self.dtype = read_header(stream)
            self._header_size = stream.tell()
        self.byte_count = math.prod(self.shape) * self.dtype.itemsize
        self.is_compressed = self.info.compress_type != ZIP_STORED
        # A deflate stream has no index. Snapshot i is the decompressor, and its input offset, at byte i * interval.
        self._snapshot_interval = max(BLOCK_BYTES, self.info.file_size // MAX_SNAPSHOT_COUNT)
        self._snapshots = [(zlib.decompressobj(-zlib.MAX_WBITS), 0)]
        self._cursor = (0, *self._snapshots[0])  # output offset, decompressor and input offset after the last read

    def check_readable(self) -> None:
        """Raise `InputError` unless the archive holds all the data that the header announces."""
        if self.dtype.hasobject:
            raise InputError(
                f"{self.path}: '{self.key}' is a pickled object array: save a numeric one, padded with NaN"
            )
        if self.info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise InputError(f"{self.path} uses a compression that numpy.savez_compressed does not")
        if self.info.file_size - self._header_size < self.byte_count:
            raise InputError(f"{self.path}: '{self.key}' is cut off")

    def read_array(self) -> NDArray[Any]:
        """The whole array, with its checksum verified."""
        self.check_readable()
        with ZipFile(self.path) as archive, archive.open(self.info) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def verify_checksum(self) -> None:
        """Read all data, and raise if its CRC-32 differs from the archive's."""
        with self.path.open("rb") as file:
            checksum = 0
            for start in range(0, self.info.file_size, BLOCK_BYTES):
                block = self._read_bytes(file, start, min(start + BLOCK_BYTES, self.info.file_size))
                checksum = zlib.crc32(block, checksum)
        if checksum != self.info.CRC:
            raise InputError(f"{self.path} is damaged: the checksum of '{self.key}' does not match")

    def read_ranges(self, ranges: list[tuple[int, int]], row_shape: tuple[int, ...]) -> NDArray[Any]:
        """The rows in the (start, stop) `ranges` of the array viewed as [rows, *row_shape]."""
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        data = bytearray()
        with self.path.open("rb") as file:
            for start, stop in ranges:
                offset = self._header_size + start * row_bytes
                data += self._read_bytes(file, offset, offset + (stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *row_shape)

    def _read_bytes(self, file: IO[bytes], start: int, stop: int) -> bytes:
        file.seek(self.info.header_offset + 26)  # the two variable lengths that end the 30-byte local header
        data_offset = self.info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        if self.is_compressed:
            return self._decompress(file, data_offset, start, stop)
        file.seek(data_offset + start)
        return file.read(stop - start)

    def _decompress(self, file: IO[bytes], data_offset: int, start: int, stop: int) -> bytes:
        interval = self._snapshot_interval
        snapshot_index = min(start // interval, len(self._snapshots) - 1)
        position, decompressor, input_offset = self._cursor
        if not snapshot_index * interval <= position <= start:
            position = snapshot_index * interval
            decompressor, input_offset = self._snapshots[snapshot_index]
        decompressor = decompressor.copy()
        parts = []
        while position < stop:
            boundary = min(start if position < start else stop, (position // interval + 1) * interval)
            file.seek(data_offset + input_offset)
            compressed = file.read(INPUT_BYTES)
            block = decompressor.decompress(compressed, min(boundary - position, BLOCK_BYTES))
            if not block and (decompressor.eof or not compressed):
                raise EOFError(f"'{self.key}' ends at byte {position:,}")
            input_offset += len(compressed) - len(decompressor.unconsumed_tail)
            if position >= start:
                parts.append(block)
            position += len(block)
            if position == len(self._snapshots) * interval:
                self._snapshots.append((decompressor.copy(), input_offset))
        self._cursor = (position, decompressor, input_offset)
        return b"".join(parts)
