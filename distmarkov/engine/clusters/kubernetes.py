"""A cluster that the Dask operator runs on Kubernetes.

The KubeCluster of dask-kubernetes supports only unencrypted tcp://, so the operator's resource is created here.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from uuid import uuid4

from distmarkov.engine.clusters.settings import ClusterSettings
from distmarkov.engine.clusters.tls import build_patch_script
from distmarkov.engine.settings import parse_memory
from distmarkov.errors import DistmarkovError, WorkerLostError

_PORT = 8786
_TLS_DIRECTORY = "/run/distmarkov-tls"
_USER_ID = 10001  # the user of deploy/Dockerfile


def _build_pod_spec(settings: ClusterSettings, name: str, role: str, arguments: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = dict(settings.options)
    container_options = options.pop("container", {})
    resources = {"cpu": "1", "memory": str(parse_memory(settings.memory or 0))}
    scheduler_fields = {
        "ports": [{"name": "tcp-comm", "containerPort": _PORT, "protocol": "TCP"}],
        "readinessProbe": {"tcpSocket": {"port": "tcp-comm"}, "periodSeconds": 5},
    }
    certificate, key = f"{_TLS_DIRECTORY}/tls.crt", f"{_TLS_DIRECTORY}/tls.key"
    tls_mount = {"name": "tls", "mountPath": _TLS_DIRECTORY, "readOnly": True}
    # Passed as source text, so that an image with another distmarkov version starts, for WorkerChecks to report.
    preload_flags = ["--preload"] if role == "scheduler" else ["--preload", "--preload-nanny"]
    container = {
        "name": role,
        "image": settings.image,
        "command": ["python", "-m", f"distributed.cli.dask_{role}"],
        "args": [
            *arguments,
            *(argument for flag in preload_flags for argument in (flag, build_patch_script())),
            *("--protocol", "tls", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            *("--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key),
        ],
        "resources": {"requests": resources, "limits": {"memory": resources["memory"]}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        **(scheduler_fields if role == "scheduler" else {}),
        **container_options,
        "volumeMounts": [*container_options.get("volumeMounts", []), tls_mount],
    }
    tls_volume = {"name": "tls", "secret": {"secretName": name, "defaultMode": 0o440}}
    user = {"runAsNonRoot": True, "runAsUser": _USER_ID, "fsGroup": _USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    return {
        "automountServiceAccountToken": False,
        "securityContext": user,
        **options,
        "containers": [container],
        "volumes": [*options.get("volumes", []), tls_volume],
    }


def _get_owner_references() -> list[dict[str, str]]:
    """Return a reference to this process's pod, if its manifest names it. Deleting the pod deletes the cluster."""
    name, uid = os.environ.get("DISTMARKOV_POD_NAME"), os.environ.get("DISTMARKOV_POD_UID")
    return [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}] if name and uid else []


def _build_cluster_resource(settings: ClusterSettings, name: str) -> dict[str, Any]:
    """Build the operator's DaskCluster: a scheduler and single-threaded workers that accept only TLS."""
    worker_arguments = [f"tls://{name}-scheduler:{_PORT}", "--name", "$(DASK_WORKER_NAME)", "--nthreads", "1"]
    worker_arguments += ["--memory-limit", str(parse_memory(settings.memory or 0))]
    worker_spec = _build_pod_spec(settings, name, "worker", worker_arguments)
    labels = {"app.kubernetes.io/name": "distmarkov"}
    return {
        "apiVersion": "kubernetes.dask.org/v1",
        "kind": "DaskCluster",
        "metadata": {"name": name, "labels": labels, "ownerReferences": _get_owner_references()},
        "spec": {
            "worker": {"replicas": settings.initial_workers, "spec": worker_spec},
            "scheduler": {
                "spec": _build_pod_spec(settings, name, "scheduler", ["--port", str(_PORT)]),
                "service": {
                    "type": "ClusterIP",
                    "selector": {"dask.org/cluster-name": name, "dask.org/component": "scheduler"},
                    "ports": [{"name": "tcp-comm", "protocol": "TCP", "port": _PORT, "targetPort": "tcp-comm"}],
                },
            },
        },
    }


def _build_secret(name: str, owner_uid: str, security: Any) -> dict[str, Any]:
    """Build the Secret with the cluster's certificate and key. Kubernetes deletes it with the owning cluster."""
    reference = {"apiVersion": "kubernetes.dask.org/v1", "kind": "DaskCluster", "name": name, "uid": owner_uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/tls",
        "metadata": {"name": name, "ownerReferences": [reference]},
        "stringData": {"tls.crt": security.tls_worker_cert, "tls.key": security.tls_worker_key},
    }


def _wait_for_scheduler(api: Any, name: str, namespace: str, timeout_seconds: float) -> Any:
    from kr8s.objects import Pod

    deadline, selector = (
        time.monotonic() + timeout_seconds,
        f"dask.org/cluster-name={name},dask.org/component=scheduler",
    )
    while True:
        pods = list(api.get(Pod, namespace=namespace, label_selector=selector))
        if pods and pods[0].ready():
            return pods[0]
        if time.monotonic() > deadline:
            status = f"its pod is {pods[0].status.phase}." if pods else "it has no pod; is the Dask operator running?"
            raise WorkerLostError(
                f"The scheduler of {name} was not ready after {timeout_seconds:.0f} s: {status} "
                f"See kubectl get events --namespace {namespace}."
            )
        time.sleep(0.5)


@contextmanager
def start_kubernetes_cluster(settings: ClusterSettings) -> Iterator[tuple[str, Any]]:
    """Create a cluster, yield its scheduler's address and TLS credentials, and delete it on exit."""
    try:
        import httpx
        import kr8s
        from kr8s.objects import Secret, new_class
    except ModuleNotFoundError:
        raise DistmarkovError("A kubernetes cluster needs kr8s. Install it with: pip install kr8s") from None
    from distributed import Security

    api_errors = (kr8s.ServerError, kr8s.APITimeoutError, httpx.HTTPError, ValueError, OSError)
    name, security = f"distmarkov-{uuid4().hex[:8]}", Security.temporary()

    def delete_cluster() -> None:
        with suppress(kr8s.NotFoundError):
            cluster.delete()

    with ExitStack() as stack:
        try:
            api = kr8s.api()
            namespace = settings.namespace or api.namespace
            cluster_class = new_class("DaskCluster", "kubernetes.dask.org/v1", asyncio=False)
            cluster = cluster_class(_build_cluster_resource(settings, name), namespace=namespace, api=api)
            cluster.create()
            stack.callback(delete_cluster)
            Secret(_build_secret(name, cluster.metadata.uid, security), namespace=namespace, api=api).create()
            pod = _wait_for_scheduler(api, name, namespace, settings.wait_seconds)
            if (
                "KUBERNETES_SERVICE_HOST" in os.environ
            ):  # this process runs in a pod, so it can reach other pods directly
                address = f"{pod.status.podIP}:{_PORT}"
            else:
                address = f"127.0.0.1:{stack.enter_context(pod.portforward(_PORT, local_port='auto'))}"
        except api_errors as error:
            raise DistmarkovError(
                f"Could not create a cluster on Kubernetes: {error}. Check that kubectl works from here, that the "
                "Dask operator is installed, and that you may create DaskClusters and Secrets in the namespace."
            ) from error
        yield f"tls://{address}", security
