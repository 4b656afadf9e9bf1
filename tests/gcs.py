"""A Google Cloud Storage emulator on loopback. In a test module: `from gcs import gcs`."""

import socket
from http.server import HTTPServer

import fsspec
import pytest


@pytest.fixture
def gcs(monkeypatch):
    """The URL of an empty bucket, as in "gs://name"."""
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # gcsfs must look for no credentials. Even with "anon", its telemetry asks a metadata server.
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # gcsfs asks two ways at once and hangs up on the slower, for which a server prints a traceback.
    monkeypatch.setattr(HTTPServer, "handle_error", lambda *_: None)
    driver = fsspec.get_filesystem_class("gs")
    driver.clear_instance_cache()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield "gs://bucket"
    driver.clear_instance_cache()
