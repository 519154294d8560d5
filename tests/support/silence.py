"""A TCP proxy on loopback whose connections can go silent, as behind a firewall that has forgotten them.

A silent connection still acknowledges what is sent, so TCP keepalives notice nothing. It passes on no byte,
no FIN and no RST, and it never comes back.
"""

import socket
import threading
from contextlib import contextmanager, suppress

_TLS_GOODBYE = bytes.fromhex("1703030013")  # the head of a record of TLS 1.3 that is as long as an alert


class Link:
    """One connection through the proxy."""

    def __init__(self, client):
        self.client, self.server = client, None
        self.is_silent = False
        self.is_deaf = False  # the server still gets requests, but its answers are lost
        self.is_open = True  # as far as the client is concerned
        self.swallowed_bytes = 0

    def silence(self, *, only_answers=False):
        self.is_silent, self.is_deaf = not only_answers, True


class Proxy:
    """Forwards `port` to `server_port`, which may be set later. Use it in a `with`."""

    def __init__(self, server_port=None):
        self.server_port = server_port
        self.links = []  # all that there have been
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._is_cut = False
        self._traps = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _close(self._listener)
        for link in self.links:
            _close(link.client, link.server)

    def working(self):
        """The open connections that are not silent."""
        return [link for link in self.links if link.is_open and not link.is_deaf]

    def silence_open(self):
        """Returns them. New connections work."""
        links = self.working()
        for link in links:
            link.silence()
        return links

    def silence_next(self, request=b"", *, only_answers=False):
        """Silences the next connection on which a client sends these bytes. Returns a list that gets it.

        `request` may also be a function that says whether some bytes are it.
        """
        is_it = request if callable(request) else lambda data: request in data
        self._traps.append((is_it, only_answers, caught := []))
        return caught

    def disarm(self, caught):
        with self._lock:
            self._traps[:] = [trap for trap in self._traps if trap[2] is not caught]

    @contextmanager
    def all_silent(self):
        """The open connections, and those that are made meanwhile. Only later ones work."""
        with self._lock:
            self._is_cut = True
            self.silence_open()
        try:
            yield
        finally:
            self._is_cut = False

    def _accept(self):
        with suppress(OSError):  # the listener has been closed
            while True:
                link = Link(self._listener.accept()[0])
                with self._lock:
                    self.links.append(link)
                    if self._is_cut:
                        link.silence()
                threading.Thread(target=self._carry_requests, args=[link], daemon=True).start()

    def _carry_requests(self, link):
        with suppress(OSError):
            if not link.is_silent:
                link.server = socket.create_connection(("127.0.0.1", self.server_port))
                for end in link.client, link.server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._carry_answers, args=[link], daemon=True).start()
            while data := link.client.recv(65536):
                if data[-24:].startswith(_TLS_GOODBYE):  # after which Python waits 30 s for the server's
                    link.is_open = False
                else:
                    self._spring_trap(link, data)
                if link.is_silent:
                    link.swallowed_bytes += len(data)
                else:
                    link.server.sendall(data)
        link.is_open = False
        _close(link.client, None if link.is_deaf else link.server)

    def _carry_answers(self, link):
        with suppress(OSError):
            while data := link.server.recv(65536):
                if link.is_deaf:
                    link.swallowed_bytes += len(data)
                else:
                    link.client.sendall(data)
        if not link.is_deaf:
            with suppress(OSError):
                link.client.shutdown(socket.SHUT_RDWR)

    def _spring_trap(self, link, data):
        with self._lock:
            trap = next((trap for trap in self._traps if trap[0](data)), None)
            if trap and not link.is_deaf:
                self._traps.remove(trap)
                link.silence(only_answers=trap[1])
                trap[2].append(link)


def _close(*sockets):
    for each in filter(None, sockets):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        each.close()
