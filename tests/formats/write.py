"""Writes a fixture of each format's current version, where none exists: `python -m tests.formats.write`."""

import argparse
import asyncio
import json
import shutil
import tempfile
from pathlib import Path

from tests.formats.promises import write_baseline
from tests.formats.stores import FIXTURES, STORES


def write_fixture(name, store):
    """An archive of the files, and beside it what reading them gives."""
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(store.write(Path(folder)))
        shutil.make_archive(FIXTURES / name, "zip", folder)
        expected = asyncio.run(store.read(Path(folder)))
    (FIXTURES / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument(
        "--replace",
        action="store_true",
        help="also overwrite those that exist, and the schemas' promises: only for versions not yet released",
    )
    replace = options.parse_args().replace
    write_baseline(replace=replace)
    for kind, store in STORES.items():
        name = f"{kind}-v{store.version}"
        if replace or not (FIXTURES / f"{name}.json").exists():
            write_fixture(name, store)
            print("wrote", name)


if __name__ == "__main__":
    main()
