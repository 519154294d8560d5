"""A network namespace that has only loopback. Karpenter has no bind address, so it must run in one."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

_OUTER = "CONTROLLERS_OUTER_NETWORK"
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # SIOCGIFFLAGS, SIOCSIFFLAGS and IFF_UP
_REQUEST = struct.Struct("16sH22x")


def run_isolated(*command):
    """Returns its exit status. It has a PID namespace too, so no server outlives it. It needs no root."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    inside = [sys.executable, "-m", __name__, *command]
    return subprocess.run([*unshare, *inside], env=os.environ | {_OUTER: _network()}).returncode


def require_isolation():
    """Some kernels put tunnel devices in every namespace, and those are down."""
    others = [name for _, name in socket.if_nameindex() if name != "lo" and _flags(_GET_FLAGS, name) & _UP]
    if others or os.environ.get(_OUTER, _network()) == _network():
        raise RuntimeError("this must run in a network namespace of its own: use `make controllers`")


def _network():
    return str(Path("/proc/self/ns/net").readlink())


def _flags(call, interface, flags=0):
    with socket.socket() as probe:
        return _REQUEST.unpack(fcntl.ioctl(probe, call, _REQUEST.pack(interface.encode(), flags)))[1]


if __name__ == "__main__":
    require_isolation()
    _flags(_SET_FLAGS, "lo", _flags(_GET_FLAGS, "lo") | _UP)
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
