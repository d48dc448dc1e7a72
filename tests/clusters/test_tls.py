"""The workaround for CPython issue 148594: its effect, and the processes that it reaches."""

import ssl
import subprocess
import sys

import pytest
from distributed import Client, Security

from distmarkov.engine.clusters import ClusterSettings, connect, tls
from tests.clusters.services import ROOT, create_keys, get_tls_patch_status, start_scheduler

pytestmark = [pytest.mark.slow, pytest.mark.integration]

ALL_PATCHED = {"scheduler": True, "nanny": True, "worker": True}

# Prints what each operation on a healthy, idle socket raises directly after a write to a closed one.
REPRODUCER = """
import socket, ssl, sys
from contextlib import suppress

server_context, client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
server_context.load_cert_chain(sys.argv[1], sys.argv[2])
client_context.check_hostname = False
client_context.load_verify_locations(sys.argv[1])

def create_pair(handshake_rounds=5):
    left, right = socket.socketpair()
    pair = (client_context.wrap_socket(left, do_handshake_on_connect=False),
            server_context.wrap_socket(right, server_side=True, do_handshake_on_connect=False))
    for end in pair:
        end.setblocking(False)
    for end in pair * handshake_rounds:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return pair

healthy, connecting, broken = create_pair(), create_pair(0), [create_pair() for _ in range(3)]
with suppress(ssl.SSLWantReadError):
    connecting[0].do_handshake()
with suppress(ssl.SSLWantWriteError):
    while True:
        healthy[0].send(bytes(1024))
reader = create_pair()
exec(sys.argv[3])
operations = [lambda: reader[1].recv(1), lambda: healthy[0].send(bytes(1024)), connecting[0].do_handshake]
for (sender, receiver), operation in zip(broken, operations):
    receiver.close()
    with suppress(OSError):
        sender.send(b"x")
    try:
        operation()
    except OSError as error:
        print(type(error).__name__)
"""
HEALTHY_ERRORS = ["SSLWantReadError", "SSLWantWriteError", "SSLWantReadError"]
PATCH = "from distmarkov.engine.clusters import tls; tls.patch_ssl()"


def run_python(*arguments):
    return subprocess.check_output([sys.executable, "-c", *arguments], cwd=ROOT, text=True).split()


@pytest.mark.parametrize(
    "setup",
    [PATCH, f"import _ssl; vars(_ssl).pop('__file__', None); {PATCH}", tls.build_patch_script()],
    ids=["shared libcrypto", "static libcrypto", "script"],
)
def test_error_of_closed_socket_is_not_raised_on_healthy_socket(tmp_path, setup):
    keys = create_keys(tmp_path / "keys")
    arguments = [REPRODUCER, keys["tls_cert"], keys["tls_key"]]
    assert run_python(*arguments, setup) == HEALTHY_ERRORS
    if run_python(*arguments, "") == HEALTHY_ERRORS:
        pytest.skip("this interpreter does not have CPython issue 148594")


def test_patch_is_idempotent_across_copies_of_the_module():
    tls.patch_ssl()
    patched = dict(vars(ssl.SSLSocket))
    tls.patch_ssl()
    exec(tls.build_patch_script(), {})
    assert dict(vars(ssl.SSLSocket)) == patched


def create_client(scheduler):
    cert, key = scheduler.keys["tls_cert"], scheduler.keys["tls_key"]
    return Client(scheduler.address, security=Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key))


def test_local_cluster_is_patched():
    with connect(ClusterSettings(workers=1, memory="1 GB")) as client:
        assert get_tls_patch_status(client) == ALL_PATCHED


def test_documented_preload_patches_every_process(tmp_path):
    preload = ["--preload", tls.__name__]
    with (
        start_scheduler(tmp_path, preload) as scheduler,
        scheduler.start_worker(arguments=[*preload, "--preload-nanny", tls.__name__]),
        create_client(scheduler) as client,
    ):
        client.wait_for_workers(1)
        assert get_tls_patch_status(client) == ALL_PATCHED


def test_external_client_patches_driver_and_cluster_without_preload(tmp_path):
    driver = """
import ssl, sys
from functools import partial
from distributed import Client, Security
from distmarkov.engine.graph import map_tasks
address, cert, key = sys.argv[1:]
with Client(address, security=Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key)):
    print(hasattr(ssl.SSLSocket.read, "clears_error_queue"))
    map_tasks([partial(abs, -1)], "test")
    print(hasattr(ssl.SSLSocket.read, "clears_error_queue"))
"""
    tls.patch_ssl()
    with (
        start_scheduler(tmp_path) as scheduler,
        scheduler.start_worker(arguments=[]),
        create_client(scheduler) as client,
    ):
        client.wait_for_workers(1)
        assert get_tls_patch_status(client) == dict.fromkeys(ALL_PATCHED, False)
        keys = scheduler.keys
        assert run_python(driver, scheduler.address, keys["tls_cert"], keys["tls_key"]) == ["False", "True"]
        assert get_tls_patch_status(client) == ALL_PATCHED
