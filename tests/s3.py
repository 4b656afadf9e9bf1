"""An S3 server on loopback. To use it in a test module: `from s3 import s3  # noqa: F401`."""

import functools
import os
import uuid

import fsspec
import pytest


@pytest.fixture
def s3(monkeypatch):
    """The URL of an empty bucket, as in "s3://name". Subprocesses inherit the way to it."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    # Nothing of the developer's own set-up may lead a test to a real account.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delitem(fsspec.config.conf, "s3", raising=False)
    # fsspec keeps its clients, and one from another test would call another port.
    driver = fsspec.get_filesystem_class("s3")
    driver.clear_instance_cache()
    bucket = f"test-{uuid.uuid4().hex[:12]}"  # moto's buckets outlive its servers
    try:
        fsspec.filesystem("s3").mkdir(bucket)
        yield f"s3://{bucket}"
    finally:
        driver.clear_instance_cache()
        server.stop()


@pytest.fixture
def s3_prefix(s3, monkeypatch):
    """The URL of a prefix, outside which nothing may be read, written or listed.

    Like S3 towards those who may not list the whole bucket, it calls a missing key forbidden.
    """
    from moto.server import DomainDispatcherApplication
    from werkzeug import Request, Response

    serve = DomainDispatcherApplication.__call__
    denied = Response("<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>", 403)

    def guarded(self, environ, start_response):
        request = Request(environ, populate_request=False, shallow=True)
        key = request.path[1:].partition("/")[2]
        if not (key or request.args.get("prefix", "")).startswith("team/") and (
            "delete" not in request.args
        ):
            return denied(environ, start_response)
        response = Response.from_app(functools.partial(serve, self), environ, buffered=True)
        return (denied if key and response.status_code == 404 else response)(
            environ, start_response
        )

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", guarded)
    fsspec.filesystem("s3").invalidate_cache()
    return f"{s3}/team"
