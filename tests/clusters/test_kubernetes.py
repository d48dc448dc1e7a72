"""Kubernetes clusters, against a mock API server that runs the pods' commands locally on loopback."""

import asyncio
import json
import os
import sys
import threading
import tomllib
from contextlib import ExitStack, suppress
from functools import partial

import pytest
import yaml
from tornado import httpserver, netutil, web, websocket

import distmarkov as dm
from distmarkov.engine.clusters import ClusterSettings, connect, kubernetes
from distmarkov.engine.graph import map_tasks
from tests.clusters.services import ROOT, find_free_ports, get_listening_addresses, get_tls_patch_status, start_process
from tests.deploy.schemas import validate_resource

pytestmark = [pytest.mark.slow, pytest.mark.integration]

CLUSTER_SECTION = tomllib.loads((ROOT / "deploy/kubernetes/cluster.toml").read_text())["cluster"]


class MockKubernetes:
    """The resources that were created, and the local processes that simulate their pods."""

    def __init__(self, directory):
        self.directory, self.pods, self.processes = directory, ExitStack(), {}
        self.created, self.deleted, self.has_operator, self.forbidden = {}, [], True, None

    def start_pods(self):
        for name, text in self.created["secrets"]["stringData"].items():
            (self.directory / name).write_text(text)
        cluster = self.created["daskclusters"]
        replacements = {
            kubernetes._TLS_DIRECTORY: str(self.directory),
            f"{cluster['metadata']['name']}-scheduler": "127.0.0.1",
        }
        for role in ("scheduler", "worker"):
            (container,) = cluster["spec"][role]["spec"]["containers"]
            arguments = "\0".join([*container["command"][1:], *container["args"], "--host", "127.0.0.1"])
            for in_pod, local in replacements.items():
                arguments = arguments.replace(in_pod, local)
            self.processes[role] = self.pods.enter_context(start_process([sys.executable, *arguments.split("\0")]))

    def describe_pod(self):
        is_ready = any(
            address.port == kubernetes._PORT for address in get_listening_addresses(self.processes["scheduler"].pid)
        )
        conditions = [{"type": name, "status": str(is_ready)} for name in ("Ready", "ContainersReady")]
        status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": conditions}
        return {"kind": "Pod", "metadata": {"name": "scheduler", "namespace": "lab"}, "status": status}


class ResourceHandler(web.RequestHandler):
    def initialize(self, state):
        self.state = state

    def post(self, kind, _name):
        if kind == self.state.forbidden:
            self.set_status(403)
            return self.write({"message": f"{kind} is forbidden"})
        resource = self.state.created[kind] = json.loads(self.request.body)
        if kind == "secrets" and self.state.has_operator:
            self.state.start_pods()
        return self.write({**resource, "metadata": {**resource["metadata"], "uid": "1234"}})

    def get(self, _kind, name):
        pods = [self.state.describe_pod()] if self.state.processes else []
        self.write(pods[0] if name else {"metadata": {}, "items": pods})

    def delete(self, kind, name):
        self.state.deleted.append(name)
        self.write(self.state.created[kind])


class VersionHandler(web.RequestHandler):
    def get(self):
        self.write({"major": "1", "minor": "33", "gitVersion": "v1.33.0"})


class PortForwardHandler(websocket.WebSocketHandler):
    async def open(self):
        reader, self.writer = await asyncio.open_connection("127.0.0.1", int(self.get_argument("ports")))
        self.forwarding_task = asyncio.create_task(self.forward_data(reader))

    async def forward_data(self, reader):
        data = b"\0\0"  # a channel's first message is its port
        with suppress(websocket.WebSocketClosedError, ConnectionError):
            while data:
                await self.write_message(b"\0" + data, binary=True)
                data = await reader.read(2**16)
        self.close()

    def on_message(self, message):
        self.writer.write(message[1:])

    def on_close(self):
        self.writer.close()


@pytest.fixture
def api(tmp_path, monkeypatch):
    kr8s = pytest.importorskip("kr8s")
    state, sockets, loop = MockKubernetes(tmp_path), netutil.bind_sockets(0, "127.0.0.1"), asyncio.new_event_loop()
    routes = [
        (r"/version/?", VersionHandler),
        (r".*/portforward", PortForwardHandler),
        (r".*/namespaces/lab/(\w+)/?(.*)", ResourceHandler, {"state": state}),
    ]
    server = httpserver.HTTPServer(web.Application(routes))
    loop.call_soon(server.add_sockets, sockets)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "lab"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{sockets[0].getsockname()[1]}"}}],
        "users": [{"name": "test", "user": {"token": "dummy"}}],
    }
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    monkeypatch.setattr(kr8s, "api", partial(kr8s.api, kubeconfig=str(tmp_path / "kubeconfig")))
    monkeypatch.setattr(kubernetes, "_PORT", find_free_ports(1)[0])
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with state.pods:
        yield state
    loop.call_soon_threadsafe(lambda: (server.stop(), loop.stop()))


@pytest.mark.parametrize("is_in_pod", [False, True])
def test_cluster_is_created_used_over_tls_and_deleted(api, is_in_pod, monkeypatch):
    if is_in_pod:
        for name, value in {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "DISTMARKOV_POD_NAME": "d",
            "DISTMARKOV_POD_UID": "9",
        }.items():
            monkeypatch.setenv(name, value)
    with connect(ClusterSettings(**CLUSTER_SECTION)) as client:
        assert client.scheduler.address.startswith("tls://127.0.0.1:")
        assert map_tasks([partial(os.getpid)], "test") != [os.getpid()]
        assert not api.deleted
        assert set(get_tls_patch_status(client).values()) == {True}
    cluster, secret = api.created["daskclusters"], api.created["secrets"]
    assert api.deleted == [cluster["metadata"]["name"]]
    assert [owner["uid"] for owner in cluster["metadata"]["ownerReferences"]] == ["9"] * is_in_pod
    assert secret["metadata"]["ownerReferences"][0]["uid"] == "1234"
    assert "PRIVATE KEY" not in json.dumps(cluster)
    assert [volume["name"] for volume in cluster["spec"]["worker"]["spec"]["volumes"]] == ["study", "tls"]
    validate_resource(cluster)
    validate_resource(secret)


@pytest.mark.parametrize(
    ("server_state", "message"),
    [({"has_operator": False}, "is the Dask operator running"), ({"forbidden": "secrets"}, "secrets is forbidden")],
    ids=["no_operator", "secrets_forbidden"],
)
def test_failed_start_reports_cause_and_deletes_cluster(api, server_state, message):
    vars(api).update(server_state)
    with pytest.raises(dm.DistmarkovError, match=message), connect(ClusterSettings(**CLUSTER_SECTION, wait="0.1 s")):
        pytest.fail("the block must not run")
    assert len(api.deleted) == 1
