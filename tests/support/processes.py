"""Runs servers as child processes, on loopback."""

import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

_START_SECONDS = 300  # generous, for a machine that is busy with other work
_TAIL_LINES = 40


def free_ports(count):
    """All are held open until the last is found, so that no two are the same."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def open_url(request, tls=None, timeout=30):
    """Like urlopen, but never through a proxy that the environment names."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    return urllib.request.build_opener(*handlers).open(request, timeout=timeout)


def run_to_end(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(f"{command} failed:\n{done.stdout}{done.stderr}", pytrace=False)


@contextmanager
def frozen(process):
    """It keeps its connections and answers nothing, as if the network were cut."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Server:
    """A process that is up once `is_ready()` is true. That may raise OSError until then."""

    def __init__(self, command, log_file, is_ready, stop_signal=signal.SIGKILL, **options):
        self._command = command
        self._stop_signal = stop_signal
        self._options = options
        self._log_file = log_file
        self._is_ready = is_ready
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Does nothing if the server is running."""
        if self._process is not None:
            return
        with self._log_file.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kills it: a graceful stop would wait for open connections, to save data that nobody wants."""
        if self._process is not None:
            self._process.send_signal(self._stop_signal)
            self._process.wait()
            self._process = None

    @property
    def pid(self):
        return self._process.pid

    def frozen(self):
        return frozen(self._process)

    def why_ended(self):
        """None while it runs."""
        status = self._process.poll()
        return None if status is None else f"Its status is {status}, and {self._log_tail()}"

    def _log_tail(self):
        lines = self._log_file.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        return "\n".join([f"{self._log_file} ends:", *lines])

    def _wait_until_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        last_error = None
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if self._is_ready():
                    return
            except OSError as error:
                last_error = error
            time.sleep(0.1)
        pytest.fail(f"the server did not start ({last_error}). {self._log_tail()}", pytrace=False)
