"""A Kubernetes API server on etcd. No kubelet runs, and controllers and a scheduler only on request."""

import http.client
import json
import secrets
import select
import ssl
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import trustme

from tests.support import fetch
from tests.support.processes import Server, free_ports, open_url

_GROUPS = {"admin": "system:masters", "fallow": "tests"}
_RBAC = "rbac.authorization.k8s.io/v1"


class Refused(OSError):
    def __init__(self, status, message):
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


@contextmanager
def run_control_plane(folder):
    control_plane = ControlPlane(folder)
    with ExitStack() as stack:
        for server in control_plane.servers:
            stack.enter_context(server)
        stack.callback(control_plane.disconnect)
        yield control_plane


class ControlPlane:
    """The helpers act as the administrator. The user `fallow` has no rights until it is granted some."""

    def __init__(self, folder):
        etcd_port, peer_port, api_port = free_ports(3)
        self.url = f"https://127.0.0.1:{api_port}"
        self._etcd_url = f"http://127.0.0.1:{etcd_port}"
        self._folder = folder
        self._tokens = {user: secrets.token_hex(16) for user in _GROUPS}
        self._created = []
        self._spare_connections = []
        self._resources = {}  # by apiVersion and kind, as discovery describes them
        self._write_credentials()
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        self._api = self._api_server(api_port)
        self.servers = [self._etcd_server(peer_port), self._api]
        self.kubeconfig = self.kubeconfig_for("admin")

    def kubeconfig_for(self, user):
        cluster = {"server": self.url, "certificate-authority": str(self._folder / "ca.pem")}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(kubeconfig))
        return path

    def request(self, method, path, body=None):
        headers = {
            "Authorization": f"Bearer {self._tokens['admin']}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        connection = self._connection()
        try:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            answer = response.read()
        except BaseException:
            connection.close()
            raise
        self._spare_connections.append(connection)
        if response.status >= 400:
            raise Refused(response.status, answer.decode())
        return json.loads(answer)

    def create(self, obj):
        """Returns the object as stored. A Namespace that exists gets the new labels and annotations."""
        try:
            stored = self.request("POST", self._collection_path(obj), obj)
        except Refused as error:
            if (error.status, obj["kind"]) != (409, "Namespace"):
                raise
            stored = self.request("PUT", self._path(obj), obj)
        self._created.append(stored)
        if obj["kind"] == "Pod" and "status" in obj:  # which the API server drops from a new pod
            stored = self.patch(stored, {"status": obj["status"]}, "status")
        return stored

    def get(self, obj):
        """The object as it is now, or None."""
        with _allowing(404):
            return self.request("GET", self._path(obj))

    def patch(self, obj, merge_patch, subresource=None):
        return self.request("PATCH", self._path(obj, subresource), merge_patch)

    def bind(self, pod, node_name):
        """Does the scheduler's part."""
        binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node_name}}
        self.request("POST", self._path(pod, "binding"), binding)

    def delete(self, obj, grace_seconds=0):
        """A pod with a grace period stays terminating, since no kubelet will confirm that it has ended."""
        options = {"gracePeriodSeconds": grace_seconds, "propagationPolicy": "Background"}
        return self.request("DELETE", self._path(obj), options)

    def grant(self, user, rules):
        """Gives a user the rules of a ClusterRole, and waits until they are in force."""
        metadata = {"name": f"test-{secrets.token_hex(4)}"}
        # A right of no other use, by which to tell that this very role has taken effect.
        probe = {"nonResourceURLs": [f"/{metadata['name']}"], "verbs": ["get"]}
        role = {"apiVersion": _RBAC, "kind": "ClusterRole", "metadata": metadata, "rules": [*rules, probe]}
        binding = {
            "apiVersion": _RBAC,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", **metadata},
            "subjects": [{"kind": "User", "name": user}],
        }
        self.create(role)
        self.create(binding)
        attributes = {"path": probe["nonResourceURLs"][0], "verb": "get"}
        review = {"spec": {"user": user, "nonResourceAttributes": attributes}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        _wait_for(lambda: self.request("POST", reviews, review)["status"]["allowed"])

    def define_crd(self, group, version, kind):
        """Serves a namespaced kind that accepts any fields, for as long as the control plane runs."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            # Without the annotation, groups under k8s.io are refused.
            "metadata": {
                "name": f"{plural}.{group}",
                "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
            },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        with _allowing(409):
            self.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

        def is_served():
            with _allowing(404):
                resources = self.request("GET", f"/apis/{group}/{version}")["resources"]
                listed = any(resource["kind"] == kind for resource in resources)
                return listed and self.request("GET", f"/apis/{group}/{version}/{plural}")

        _wait_for(is_served)

    def scheduler(self, until):
        """A kube-scheduler that never preempts. Entering it waits for `until()`, and leaving it stops it.

        It reads every node and pod before it tries the first, so it cannot miss what was written earlier.
        """
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
        }
        path = self._folder / "kube-scheduler.json"
        path.write_text(json.dumps(config))
        command = [fetch.kube_scheduler(), f"--config={path}", "--secure-port=0"]
        return Server(command, self._folder / "kube-scheduler.log", until)

    def controller_manager(self):
        """Those of workloads, budgets, autoscalers and garbage. They start work a moment after entering."""
        command = [
            fetch.kube_controller_manager(),
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=deployment,replicaset,statefulset,job,cronjob,disruption,"
            "horizontalpodautoscaling,garbagecollector",
            "--horizontal-pod-autoscaler-sync-period=1s",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        return Server(command, self._folder / "kube-controller-manager.log", lambda: True)

    def stop_api(self):
        self._api.stop()

    def start_api(self):
        self._api.start()

    def revision(self):
        """Of a write of our own, so that it is newer than any that a client has seen."""
        return self._etcd("kv/put", {"key": "dGljaw==", "value": ""})["header"]["revision"]

    def compact(self, revision=None):
        """Drops etcd's history. Once the API server has restarted, older resource versions give 410."""
        self._etcd("kv/compaction", {"revision": revision or self.revision(), "physical": True})

    def clear(self):
        """Undoes `create`. Only a controller manager can finish off a Namespace, so those are left bare."""
        self.start_api()
        while self._created:
            obj = self._created.pop()
            if obj["kind"] == "Namespace":
                self.patch(obj, {"metadata": {"labels": None, "annotations": None}})
                continue
            with _allowing(404):
                if self.delete(obj)["metadata"].get("finalizers"):
                    self.patch(obj, {"metadata": {"finalizers": None}})

    def disconnect(self):
        while self._spare_connections:
            self._spare_connections.pop().close()

    def _connection(self):
        """One that no other thread has. They are used again, as a TLS handshake costs more than a request."""
        with suppress(IndexError):
            connection = self._spare_connections.pop()
            if connection.sock and select.select([connection.sock], [], [], 0)[0]:
                connection.close()  # as the server has. The next request opens it again.
            return connection
        return http.client.HTTPSConnection(self.url.removeprefix("https://"), timeout=60, context=self._tls)

    def _path(self, obj, subresource=None):
        return "/".join(filter(None, [self._collection_path(obj), obj["metadata"]["name"], subresource]))

    def _collection_path(self, obj):
        version, kind = obj["apiVersion"], obj["kind"]
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        if (version, kind) not in self._resources:
            for resource in self.request("GET", root)["resources"]:
                if "/" not in resource["name"]:
                    self._resources[version, resource["kind"]] = resource
        resource = self._resources[version, kind]
        if resource["namespaced"]:
            root += f"/namespaces/{obj['metadata'].get('namespace', 'default')}"
        return f"{root}/{resource['name']}"

    def _etcd(self, path, body):
        request = urllib.request.Request(f"{self._etcd_url}/v3/{path}", json.dumps(body).encode())
        with open_url(request) as response:
            return json.load(response)

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self._folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self._folder / "server.pem")
        certificate.private_key_pem.write_to_path(self._folder / "server.key")
        rows = [f"{token},{user},{user},{_GROUPS[user]}\n" for user, token in self._tokens.items()]
        (self._folder / "tokens.csv").write_text("".join(rows))

    def _etcd_server(self, peer_port):
        command = [
            fetch.etcd(),
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
            "--unsafe-no-fsync",
        ]
        return Server(command, self._folder / "etcd.log", lambda: self._etcd("maintenance/status", {}))

    def _api_server(self, port):
        command = [
            fetch.kube_apiserver(),
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._folder}/server.pem",
            f"--tls-private-key-file={self._folder}/server.key",
            f"--token-auth-file={self._folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={self._folder}/server.key",
            f"--service-account-signing-key-file={self._folder}/server.key",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.96.0.0/24",
            # Both count on controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--kubelet-preferred-address-types=InternalIP",
        ]
        return Server(command, self._folder / "kube-apiserver.log", self._is_api_ready)

    def _is_api_ready(self):
        headers = {"Authorization": f"Bearer {self._tokens['admin']}"}
        open_url(urllib.request.Request(f"{self.url}/readyz", headers=headers), self._tls).close()
        return all(self.request("GET", f"/api/v1/namespaces/{name}") for name in ("default", "kube-system"))


@contextmanager
def _allowing(status):
    try:
        yield
    except Refused as error:
        if error.status != status:
            raise


def _wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the API server did not catch up"
        time.sleep(0.05)
