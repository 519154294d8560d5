"""Ways to deploy the workers and the ledger. The suite stands in for the connectors, at speed."""

import json
import socket
from itertools import count

from connectors.bus.kafka_topics import ensure_topics
from fallow.config import load_settings
from fallow.storage import topic_specs
from tests.faults.day import CLUSTER
from tests.faults.disk import small_disk
from tests.faults.faults import SESSION_SECONDS
from tests.faults.probe import Probe
from tests.faults.rig import Rig
from tests.faults.supervisor import Supervised
from tests.support.command import write_config
from tests.support.kafka import run_kafka_cluster, unsecured_jwt
from tests.support.postgresql import run_postgresql
from tests.support.silence import Proxy

PARTITIONS = 4


class KafkaRig(Rig):
    @classmethod
    async def start(cls, run, day, brokers, kafka, ledger, database=None):
        """`database` is a proxy, through which the ledger role is to reach PostgreSQL."""
        section = {
            "partitions": PARTITIONS,
            "checkpoint_every": "2s",
            "session_timeout": f"{SESSION_SECONDS}s",
        }
        config = write_config(run.folder, cluster=CLUSTER, kafka=section | kafka, ledger=ledger)
        rig = cls(run, day, (await probe_kafka(run, config, brokers)).follow())
        rig.brokers, rig._config, rig._numbers = brokers, config, count(1)
        rig.database, rig.is_encrypted = database, "tls" in kafka
        rig.ledger = await rig._start_role("ledger", "ledger")
        for _ in range(2):
            await rig.add_worker()
        return rig

    async def add_worker(self):
        self.workers.append(worker := await self._start_role(f"worker-{next(self._numbers)}", "worker"))
        return worker

    async def _start_role(self, name, kind):
        role = Supervised(self.run, name, self._config, "--role", kind)
        if self.brokers[0].proxies:
            role.kafka = [broker.proxies.pop() for broker in self.brokers]
            role.variables["FALLOW_KAFKA__BROKERS"] = ",".join(proxy.address for proxy in role.kafka)
        if kind == "ledger" and self.database:
            url = self.probe.settings.ledger.url
            role.variables["FALLOW_LEDGER__URL"] = url.replace(
                f":{self.database.server_port}", f":{self.database.port}"
            )
        return await role.start()


async def probe_kafka(run, config, brokers):
    probe = Probe(run, load_settings(config, {}), ",".join(broker.brokers for broker in brokers))
    await ensure_topics(probe.settings.kafka, topic_specs(probe.settings))
    await probe.compact_checkpoints_early()
    return probe


async def scram_and_postgresql(run, days, counts):
    (broker,) = brokers = await run.enter(run_kafka_cluster(run.folder, 1))
    postgresql = await run.enter(run_postgresql())
    rig = await KafkaRig.start(
        run, await days(PARTITIONS), brokers, _scram(broker), {"url": postgresql.url("postgres")}
    )
    rig.postgresql = postgresql
    await rig.suffer(counts)


async def behind_proxies(run, days, counts, *, broker_count=1, protocol="PLAINTEXT"):
    cluster = run_kafka_cluster(run.folder, broker_count, proxied=3, behind_proxies=protocol)
    brokers, postgresql = await run.enter(cluster), await run.enter(run_postgresql())
    kafka = {"brokers": brokers[0].brokers} | (_scram(brokers[0]) if protocol == "SASL_SSL" else {})
    ledger, database = {"url": postgresql.url("postgres")}, run.stack.enter_context(Proxy(postgresql.port))
    rig = await KafkaRig.start(run, await days(PARTITIONS), brokers, kafka, ledger, database)
    await rig.suffer(counts)


async def behind_proxies_with_tls(run, days, counts):
    await behind_proxies(run, days, counts, protocol="SASL_SSL")


async def three_brokers_behind_proxies(run, days, counts):
    await behind_proxies(run, days, counts, broker_count=3)


def _scram(broker):
    sasl = {"mechanism": "SCRAM-SHA-512", "username": broker.username, "password": broker.password}
    return {"brokers": broker.scram_brokers, "tls": True, "ca_file": broker.ca_file, "sasl": sasl}


async def three_brokers(run, days, counts):
    disk = _disk(run, may_mount=True)
    brokers = await run.enter(run_kafka_cluster(run.folder, 3))
    kafka = {"brokers": ",".join(broker.brokers for broker in brokers)}
    rig = await KafkaRig.start(
        run, await days(PARTITIONS), brokers, kafka, {"file": disk.folder / "ledger.db"}
    )
    rig.disk = disk
    await rig.suffer(counts)


async def oauth(run, days, counts):
    """The broker also ends every session after 3 seconds."""

    def issue_token(lifetime_seconds):
        (run.folder / "next").write_text(unsecured_jwt(lifetime_seconds))
        (run.folder / "next").replace(run.folder / "token")

    (broker,) = brokers = await run.enter(run_kafka_cluster(run.folder, 1))
    issue_token(86_400)
    sasl = {"mechanism": "OAUTHBEARER", "token_file": run.folder / "token"}
    kafka = {"brokers": broker.oauth_brokers, "tls": True, "ca_file": broker.ca_file, "sasl": sasl}
    rig = await KafkaRig.start(
        run, await days(PARTITIONS), brokers, kafka, {"file": run.folder / "ledger.db"}
    )
    rig.issue_token = issue_token
    await rig.suffer(counts)


async def no_broker(run, days, counts, *, may_mount=True):
    disk = _disk(run, may_mount=may_mount)
    config = without_connectors(run, run.folder, CLUSTER, disk.folder)
    day = await days(1)
    rig = Rig(run, day, Probe(run, load_settings(config, {})).follow())
    rig.disk, rig.ledger = disk, await Supervised(run, "single", config).start()
    await rig.suffer(counts)
    assert run.evidence[0].sizes()["repeats"] == 0, "with no broker, no event may be sent twice"


def without_connectors(run, folder, cluster, state_dir):
    """The config of a single process whose API server never answers, so that its connectors write nothing."""
    silent = run.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    kubeconfig = {
        "clusters": [
            {"name": "silent", "cluster": {"server": f"http://127.0.0.1:{silent.getsockname()[1]}"}}
        ],
        "contexts": [{"name": "silent", "context": {"cluster": "silent"}}],
        "current-context": "silent",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    return write_config(
        folder,
        cluster=cluster,
        state_dir=state_dir,
        kubernetes={"kubeconfig": folder / "kubeconfig"},
        dashboard={"enabled": False},
    )


def _disk(run, *, may_mount):
    disk = run.stack.enter_context(small_disk(run.folder / "disk", may_mount=may_mount))
    run.remarks.append(f"The full disk was {disk.name}.")
    return disk
