"""The order of the test files, so that those that wait for a server run beside those that compute."""

from xdist.scheduler import LoadFileScheduling

# These wait the longest, so none may be left for the end.
_FIRST = "tests/test_live.py", "tests/compose/", "tests/faults/", "tests/manual/", "tests/sinks/reaper/"
_SERVERS = {"kafka", "control_plane"}


def put_waiting_files_first(items):
    with_servers = {item.path for item in items if _SERVERS.intersection(item.fixturenames)}

    def rank(item):
        first = (index for index, start in enumerate(_FIRST) if item.nodeid.startswith(start))
        return next(first, len(_FIRST) + (item.path not in with_servers))

    items.sort(key=rank)


class FromBothEnds(LoadFileScheduling):
    """The second worker takes files from the far end. It keeps a core busy, and starts few servers."""

    def _assign_work_unit(self, node):
        if node.gateway.id == "gw1":
            self.workqueue.move_to_end(next(reversed(self.workqueue)), last=False)
        super()._assign_work_unit(node)
