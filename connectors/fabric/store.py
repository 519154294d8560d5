"""The file that keeps the imported fabric tests."""

from pathlib import Path

import msgspec

from schemas.errors import FallowError
from schemas.scheduling import FabricTest

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 * 1024 * 1024


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    tests: tuple[FabricTest, ...]


def read_tests(path: Path) -> tuple[FabricTest, ...]:
    """A file that does not exist holds no tests."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return ()
    except OSError as error:
        raise FallowError(f"cannot read the fabric tests in {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise FallowError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = data.decode("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) != FORMAT_VERSION:
            raise FallowError(f"{path} has format version {version}, and this Fallow reads {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=_File).tests
    except (ValueError, RecursionError) as error:
        raise FallowError(f"{path} is not a file that `fallow fabric import` wrote: {error}") from None
