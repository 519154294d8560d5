"""Keeps a `fallow run` process running, as a kubelet would. One that hangs is left to hang."""

import asyncio
import re
import signal
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT

from tests.faults.run import until
from tests.support.command import FALLOW, environment
from tests.support.monitoring import Monitor

_RESTART_SECONDS = 1


class Supervised:
    def __init__(self, run, name, config, *arguments):
        self.name = name
        self.process = None
        self.lines = []  # of all its lives
        self.variables = {}  # for the environment of its next life
        self.on_start = lambda: None
        self.kafka = []  # its proxy for each broker, if it has any
        self._run = run
        self._command = [FALLOW, "run", "-c", config, *arguments]
        self._born_at_line = 0
        self._stopping = False
        self._lives = None
        run.stack.push_async_callback(self.stop)

    async def start(self):
        self._stopping = False
        await self._spawn()
        self._lives = asyncio.create_task(self._supervise())
        return self

    async def stop(self, how=signal.SIGKILL):
        """Returns the exit status."""
        if self._lives:
            self._stopping = True
            self.send(how)
            await until(self._lives.done, f"{self.name} to end", 0.01)
            self._lives = None
            return self.process.returncode
        return None

    async def kill_and_restart(self):
        await self.stop()
        await self._run.pause(1)
        await self.start()

    def send(self, number):
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    def listener(self, pattern):
        """A function that finds the pattern in what is logged from now on."""
        first = len(self.lines)
        return lambda: re.search(pattern, "".join(self.lines[first:]))

    def address(self, words):
        """The URL that this life has logged after the words, or None."""
        found = re.search(rf"{words} (http://[\d.:]+)", "".join(self.lines[self._born_at_line :]))
        return found and found[1]

    async def is_ready(self, check=None):
        return await self.status(f"/readyz/{check}" if check else "/readyz") == 200

    async def status(self, path, words="metrics are at"):
        """None if it does not answer."""
        with suppress(OSError):
            if url := self.address(words):
                return (await asyncio.to_thread(Monitor(url).get, path))[0]
        return None

    async def _spawn(self):
        self._born_at_line = len(self.lines)
        # Through a pipe, so that it can still log when it cannot write a file.
        self.process = await asyncio.create_subprocess_exec(
            *self._command,
            cwd=self._run.folder,
            env=environment(**self.variables),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            limit=2**24,
        )
        self.on_start()

    async def _supervise(self):
        with (self._run.folder / f"{self.name}.log").open("a", buffering=1) as log:
            while True:
                async for line in self.process.stdout:
                    self.lines.append(line.decode(errors="replace"))
                    log.write(self.lines[-1])
                    is_alive = "makes no progress" not in self.lines[-1]
                    self._run.expect(is_alive, f"{self.name} has failed /healthz: {self.lines[-1]}")
                print(f"--- exit status {await self.process.wait()}", file=log)
                if not self._stopping:
                    last_words = "".join(self.lines[self._born_at_line :][-1:]).strip()
                    self._run.exits[re.sub(r"\d+", "N", f"{self.name}: {last_words}")[:100]] += 1
                    await asyncio.sleep(_RESTART_SECONDS)
                if self._stopping:
                    return
                await self._spawn()
                if self._stopping:
                    self.send(signal.SIGKILL)
