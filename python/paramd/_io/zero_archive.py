"""Reads what torch.save wrote, but runs none of its code and leaves its tensors on the disk."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paramd._native import Error

_RUN_BYTES = 4 << 20
# A zip entry's own header, of which only the sizes of its name and its extra field matter here.
_ENTRY_HEADER = struct.Struct("<26xHH")
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_NUMPY_SCALARS = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i", "b1": "?"}


class StandIn:
    """Stands for an object of any class, or the result of any function, that a pickle names."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *arguments: Any) -> None:
        """Pickles fill subclasses of dict and list through these."""

    __setitem__ = append = extend = _ignore


class _Record:
    """An entry of an archive. No file stays open, since a checkpoint may have thousands."""

    def __init__(self, path: Path, entry: zipfile.ZipInfo) -> None:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise Error(f"{path} was compressed after torch.save wrote it")
        self.path = path
        self.size = entry.file_size
        self._entry = entry
        self._is_verified = entry.CRC == 0  # torch.save can be told to leave checksums out.

    def read_into(self, offset: int, into: memoryview) -> None:
        """The first call checks all of the entry against its checksum."""
        if not self._is_verified:
            self._verify()
        with self._open(offset) as file:
            if file.readinto(into) != len(into):
                raise Error(f"{self.path} is truncated")

    def _verify(self) -> None:
        checksum = 0
        with self._open(0) as file:
            for done in range(0, self.size, _RUN_BYTES):
                checksum = zlib.crc32(file.read(min(_RUN_BYTES, self.size - done)), checksum)
        if checksum != self._entry.CRC:
            raise Error(f"{self.path} is damaged: {self._entry.filename} fails its checksum")
        self._is_verified = True

    @contextlib.contextmanager
    def _open(self, offset: int) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._entry.header_offset)
                skipped = sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size)))
                file.seek(skipped + offset, io.SEEK_CUR)
                yield file
        except (OSError, struct.error) as error:
            raise Error(f"cannot read {self.path}: {error}") from None


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. Two are equal if they are the same view of the same memory."""

    record: _Record
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_flat(self) -> bool:
        return len(self.shape) == 1 and (self.strides == (1,) or self.count <= 1)

    @property
    def extent(self) -> int:
        """How many elements lie between its first and its last, both included."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self.count else 0

    def read(self) -> Tensor:
        span = torch.empty(self.extent, dtype=self.dtype, device="cpu")
        self.read_run(0, span)
        return span.as_strided(self.shape, self.strides).contiguous()

    def read_run(self, start: int, into: Tensor) -> None:
        """Fills a vector of this dtype with the elements that are stored from `start` on."""
        if into.numel() > 0:
            offset = (self.offset + start) * self.dtype.itemsize
            self.record.read_into(offset, into.view(torch.uint8).numpy().data)


def load(path: Path) -> Any:
    """Returns a StoredTensor for each tensor, and a StandIn for each object that needs code."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        records = {name: _Record(path, entry) for name, entry in entries.items()}
        if "byteorder" in records and _content(records["byteorder"]) != b"little":
            raise Error(f"{path} was written on a big-endian machine")
        return _Unpickler(records).load()
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise Error(f"{path} is truncated, or is not in torch.save's zip format") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise Error(f"{path} is damaged: {error!r}") from None


def _content(record: _Record) -> bytearray:
    if record.size > record.path.stat().st_size:
        raise Error(f"{record.path} is truncated")
    content = bytearray(record.size)
    record.read_into(0, memoryview(content))
    return content


class _Unpickler(pickle.Unpickler):
    def __init__(self, records: dict[str, _Record]) -> None:
        super().__init__(io.BytesIO(_content(records["data.pkl"])))
        self._records = records

    def find_class(self, module: str, name: str) -> Any:
        """Imports nothing. A pickle can set attributes on the result, so no result is shared."""
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (build := _BUILDERS.get(f"{module}.{name}")) is not None:
            return lambda *arguments: build(*arguments)
        return type(name, (StandIn,), {})

    def persistent_load(self, key: Any) -> tuple[_Record, Any]:
        _, dtype, name, *_ = key
        return self._records[f"data/{name}"], dtype


def _tensor(
    storage: Any, offset: int, shape: Any, strides: Any, *rest: Any
) -> StoredTensor | StandIn:
    record, dtype = storage
    if not isinstance(dtype, torch.dtype):
        return StandIn()
    tensor = StoredTensor(record, dtype, offset, tuple(shape), tuple(strides))
    end = (offset + tensor.extent) * dtype.itemsize
    if min((offset, *shape, *strides)) < 0 or (tensor.count > 0 and end > record.size):
        raise Error(f"{record.path} is damaged: a tensor lies outside its storage")
    return tensor


def _numpy_scalar(dtype: StandIn, data: bytes) -> Any:
    """A scheduler that computes with NumPy leaves NumPy scalars as learning rates."""
    code = _NUMPY_SCALARS.get(dtype.arguments[0])
    return StandIn() if code is None else struct.unpack(code, data)[0]


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "__builtin__.set": set,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._utils._rebuild_tensor_v2": _tensor,
}
