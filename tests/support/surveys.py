"""Takes Kubernetes objects through the connector, and asks about the jobs among them."""

from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from schemas.settings.config import Settings
from streams.cluster.state import Cluster, Idleness
from streams.folds.fleet.waiting import assess
from tests.support.scene import ms


def cluster_of(objects, idle=(), settings=None):
    """`idle` names the pods that have an idle finding."""
    settings = settings or Settings()
    records, cluster = Records(settings), Cluster(rules=settings.fleet_rules(0))
    for observation in records.cluster.in_order([Observation(parse_object(each), ms(0)) for each in objects]):
        records.see(observation)
    for record in records.drain()[1]:
        cluster.apply(record)
    cluster.idle = {cluster.bound_pods[key].uid: Idleness(ms(-10), False) for key in idle}
    return cluster


def verdicts(objects, idle=(), settings=None):
    """By name, each job's event data if it is stranded, and else the reason that it is not."""
    cluster = cluster_of(objects, idle, settings)
    jobs = *cluster.pending_pods.values(), *cluster.workloads.values(), *cluster.pod_groups.values()
    names = {job.uid: job.name for job in jobs}
    return {names.get(uid, uid): each for uid, each in assess(cluster, (), ms(0), ms(1)).verdicts.items()}


def verdict(*objects, **more):
    (only,) = verdicts(objects, **more).values()
    return only
