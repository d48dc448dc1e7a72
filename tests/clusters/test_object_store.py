import http.client
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.engine.clusters import ClusterSettings, connect
from distmarkov.maintenance import clean, verify
from distmarkov.storage import object_store
from distmarkov.storage.directory import StorageDirectory

ROWS = np.arange(600, dtype=np.float32).reshape(150, 4)


class FailureInjectingProxy(BaseHTTPRequestHandler):
    """Forward requests to the real server, and inject the failures queued for their HTTP method."""

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pending_failures = self.server.failures.get(self.command)
        failure = pending_failures.pop(0) if pending_failures else None
        status, headers, response_body = (
            failure,
            {},
            f"<Error><Code>InjectedFailure</Code><Request>{self.headers}</Request></Error>".encode(),
        )
        if not isinstance(failure, int):
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, headers, response_body = response.status, dict(response.headers), response.read()
            upstream.close()
        if failure != "drop_response":
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(response_body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(
                response_body[: len(response_body) // 2] if failure == "truncate_response" else response_body
            )

    do_GET = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *_):
        pass


@pytest.fixture
def unreliable_s3(s3_port, configure_s3):
    """Yield a directory on S3, and the dictionary of failures to inject by HTTP method."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FailureInjectingProxy) as server:
        server.upstream_port, server.failures = s3_port, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        configure_s3(server.server_port)
        yield StorageDirectory.from_location(f"s3://studies/{uuid4().hex}"), server.failures
        server.shutdown()


@pytest.mark.integration
def test_store_save_clean_and_verify_work_on_s3(bucket):
    with dm.configure(chunk_shape=(40, 2)):
        dm.from_arrays([ROWS], store=f"{bucket}/a study/é.zarr")
    assert_array_equal(dm.open_ensemble(f"{bucket}/a study/é.zarr/")[0], ROWS)
    for size in (40, 50):
        dm.fit_msm(np.ones((size, size))).save(f"{bucket}/msm.zarr")
    assert len(clean(bucket, older_than=0).removed) == 1
    assert dm.load(f"{bucket}/msm.zarr").transition_matrix.shape == (50, 50)
    assert verify(bucket).ok
    store = StorageDirectory.from_location(f"{bucket}/a study/é.zarr")
    (chunk,) = [name for name, _, _ in store.list_files() if name.endswith("c/1/1")]
    store.write(chunk, bytes(store.read(chunk))[:-1])
    (message,) = verify(bucket).faults
    assert f"{chunk} is truncated" in message


@pytest.mark.integration
def test_exactly_one_concurrent_writer_creates_a_file(bucket):
    directory = StorageDirectory.from_location(bucket)
    with ThreadPoolExecutor(3) as pool:
        for name in "ab":
            is_created = list(pool.map(directory.create, [name] * 3, [bytes([i]) for i in range(3)]))
            assert [i for i in range(3) if is_created[i]] == list(directory.read(name))


@pytest.mark.integration
@pytest.mark.parametrize("failures", [[503, 500], [429], [409, 409], ["drop_response"]])
def test_write_is_retried_after_transient_failures(unreliable_s3, failures):
    directory, pending_failures = unreliable_s3
    pending_failures["PUT"] = list(failures)
    assert directory.create("file", b"first")
    assert (pending_failures["PUT"], directory.read("file"), directory.create("file", b"second")) == (
        [],
        b"first",
        False,
    )


@pytest.mark.integration
@pytest.mark.parametrize("failure", [503, "drop_response", "truncate_response"])
def test_read_is_retried_after_transient_failure(unreliable_s3, failure):
    directory, pending_failures = unreliable_s3
    directory.write("file", ROWS.tobytes())
    pending_failures["GET"] = [failure]
    assert directory.read("file") == ROWS.tobytes()
    assert not pending_failures["GET"]


@pytest.mark.integration
def test_error_omits_credentials_quoted_by_the_service(unreliable_s3, monkeypatch):
    directory, pending_failures = unreliable_s3
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        "[default]\naws_access_key_id=dummy-name\naws_secret_access_key=dummy-secret\naws_session_token=dummy-token"
    )
    pending_failures["PUT"] = [403]
    with pytest.raises(dm.DistmarkovError, match=r"InjectedFailure.*Check the credentials") as caught:
        directory.write("file", b"")
    assert "dummy-" not in "".join(traceback.format_exception(caught.value))


def test_failure_description_masks_secrets_of_other_services(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "hunter2hunter2")
    description = object_store.describe_failure(
        OSError("GET http://me:hunter2@host/a?sig=hunter2&x=1 failed with hunter2hunter2")
    )
    assert description == "GET http://host/a failed with ***."


@pytest.mark.integration
def test_keys_and_endpoint_are_read_from_aws_profile(bucket, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
    lines = [f"{name.lower().replace('aws_end', 'end')} = {os.environ[name]}" for name in names]
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("\n".join(["[profile lab]", "region = eu-west-1", *lines]))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert object_store._load_s3_options()["endpoint"].startswith("http://127.0.0.1:")
    StorageDirectory.from_location(bucket).write("file", b"text")
    assert StorageDirectory.from_location(bucket).list_children() == ["file"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "No credentials for S3"),
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, "SignatureDoesNotMatch. Check the credentials"),
        ({"AWS_SKIP_SIGNATURE": "true"}, "AccessDenied"),
        ({"AWS_PROFILE": "absent"}, r"profile \(absent\) could not be found"),
    ],
    ids=["no_keys", "wrong_secret", "unsigned", "unknown_profile"],
)
def test_invalid_credentials_raise_error_with_cause(bucket, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.open_ensemble(bucket)


@pytest.mark.integration
def test_persistent_failure_and_missing_bucket_raise_errors(unreliable_s3, monkeypatch):
    directory, pending_failures = unreliable_s3
    monkeypatch.setitem(object_store.RETRY_CONFIG, "max_retries", 1)
    with pytest.raises(dm.DistmarkovError, match="Check the bucket's name"):
        dm.open_ensemble("s3://no-such-bucket/store")
    pending_failures["GET"] = [503] * 2
    with pytest.raises(dm.DistmarkovError, match="503"):
        directory.read("file")


@pytest.mark.integration
def test_rejects_service_that_ignores_conditional_writes(bucket, monkeypatch):
    monkeypatch.setattr(StorageDirectory, "create", lambda *_: True)
    with pytest.raises(dm.DistmarkovError, match="ignores conditional"), connect(ClusterSettings(), outputs=[bucket]):
        pytest.fail("the block must not run")


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@b/x", "s3://key:a/hunter2@b/x", "az://c/x?sv=1&sig=hunter2", "https://hunter2@host/x"]
)
def test_rejects_url_with_secret_without_quoting_it(url):
    with pytest.raises(dm.DistmarkovError, match="expected") as caught:
        StorageDirectory.from_location(url)
    assert "hunter2" not in str(caught.value)


def test_accepts_urls_without_secrets(tmp_path):
    assert object_store.require_plain_url("gs://my-bucket/run?/a@b*.xtc") == "gs://my-bucket/run?/a@b*.xtc"
    assert StorageDirectory.from_location(f"file://{tmp_path}") == StorageDirectory.from_location(tmp_path)
