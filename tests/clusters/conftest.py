import os
from uuid import uuid4

import pytest

from distmarkov.storage.object_store import open_bucket
from tests.clusters import services


@pytest.fixture
def configure_s3(monkeypatch, tmp_path):
    """Yield a function that replaces all AWS environment variables by those for S3 at a loopback port."""

    def set_environment(port):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in services.build_s3_environment(port, tmp_path).items():
            monkeypatch.setenv(name, value)
        open_bucket.cache_clear()

    yield set_environment
    open_bucket.cache_clear()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with services.start_s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield int(environment["AWS_ENDPOINT_URL"].rpartition(":")[2])


@pytest.fixture
def bucket(s3_port, configure_s3):
    """Return the URL of an empty directory on a real S3 server."""
    configure_s3(s3_port)
    return f"s3://studies/{uuid4().hex}"


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """Start a real `dask scheduler` over TLS, without workers."""
    with services.start_scheduler(tmp_path_factory.mktemp("scheduler")) as server:
        yield server
