"""What the dashboard knows, and the questions that it answers."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from fallow.dashboard.answers.common import Freshness
from fallow.dashboard.answers.control import (
    Frameworks,
    FrameworksQuery,
    PodDetail,
    PodQuery,
    Pods,
    PodsQuery,
    WorkloadDetail,
    WorkloadQuery,
)
from fallow.dashboard.answers.costs import Actions, ActionsQuery, Costs, CostsQuery, ExportQuery
from fallow.dashboard.answers.overview import (
    Nodes,
    NodesQuery,
    Overview,
    OverviewQuery,
    Workloads,
    WorkloadsQuery,
)
from fallow.dashboard.answers.topology import (
    JobShapes,
    ShapesQuery,
    Topology,
    TopologyQuery,
    Waiting,
    WaitingQuery,
)
from schemas.bus import Bus
from schemas.errors import FallowError
from schemas.settings import Settings


class NotFoundError(FallowError):
    """There is no such workload or pod, or no longer."""


class Model:
    """It answers from the start, with empty tables until `run` or `catch_up` has read the topics."""

    def __init__(self, settings: Settings, bus: Bus) -> None:
        self.settings, self.bus = settings, bus

    async def run(self) -> None:
        """Follows the topics for ever."""
        raise NotImplementedError

    async def catch_up(self) -> None:
        """Reads what the topics hold now."""
        raise NotImplementedError

    async def freshness(self) -> Freshness:
        raise NotImplementedError

    async def overview(self, query: OverviewQuery) -> Overview:
        raise NotImplementedError

    async def nodes(self, query: NodesQuery) -> Nodes:
        raise NotImplementedError

    async def workloads(self, query: WorkloadsQuery) -> Workloads:
        """For the overview with `holding`, and for the control panel without."""
        raise NotImplementedError

    async def frameworks(self, query: FrameworksQuery) -> Frameworks:
        raise NotImplementedError

    async def pods(self, query: PodsQuery) -> Pods:
        raise NotImplementedError

    async def workload(self, query: WorkloadQuery) -> WorkloadDetail:
        """Raises NotFoundError."""
        raise NotImplementedError

    async def pod(self, query: PodQuery) -> PodDetail:
        """Raises NotFoundError."""
        raise NotImplementedError

    async def topology(self, query: TopologyQuery) -> Topology:
        raise NotImplementedError

    async def waiting(self, query: WaitingQuery) -> Waiting:
        raise NotImplementedError

    async def shapes(self, query: ShapesQuery) -> JobShapes:
        raise NotImplementedError

    async def costs(self, query: CostsQuery) -> Costs:
        raise NotImplementedError

    async def actions(self, query: ActionsQuery) -> Actions:
        raise NotImplementedError

    def export(self, query: ExportQuery) -> AbstractAsyncContextManager[Path]:
        """A file that lasts until the context ends."""
        raise NotImplementedError
