"""The processes that fold a large history."""

import os
import subprocess
import sys

import pytest

from common.errors import FallowError
from common.times import DAY_MS
from connectors.recording.period import Period
from fallow.offline.node_columns import process
from fallow.offline.node_worker import Share

# Its process never gets past loading the shelf, since nothing is written to the pipe.
_PARENT = """
import asyncio, pathlib, sys
from connectors.recording.period import Period
from fallow.offline.node_columns import process
from fallow.offline.node_worker import Share

class Endless:
    def __reduce__(self):
        return pathlib.Path(sys.argv[1]).read_bytes, ()

async def main():
    with process() as worker:
        await anext(worker(Share({}, {"n": Endless()}, [], [Period(0, 1)], Period(0, 1))))

asyncio.run(main())
"""


def test_they_end_with_a_parent_that_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    command, variables = [sys.executable, "-c", _PARENT, pipe], os.environ | {"TMPDIR": str(tmp_path)}
    # The pipe opens once the process is at work.
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=variables) as parent, pipe.open("w"):
        parent.kill()
        # The output ends only when every process that shares it has.
        assert parent.communicate(timeout=120)[1] == b""


async def test_one_that_fails_is_an_error_and_not_a_shorter_history():
    day = Period(0, DAY_MS)
    with process() as worker, pytest.raises(FallowError, match="ended with status 1"):
        await anext(worker(Share({"n": [b""]}, {}, [], [day], day)))
