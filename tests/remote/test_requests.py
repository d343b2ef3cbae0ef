"""How stores misbehave, against a small S3 on loopback. In new interpreters, since obstore cannot fork."""

import http.server
import re
import socket
import struct
import textwrap
import threading
import time
import urllib.parse
from pathlib import Path

import pytest

from support import python


class S3(http.server.BaseHTTPRequestHandler):
    """One bucket in memory. `server.quirk(request)` may answer in its place."""

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.key = urllib.parse.unquote(self.path.partition("?")[0]).removeprefix("/runs").lstrip("/")
        self.server.requests.append(self.command)
        if not self.server.quirk(self):
            getattr(self, f"on_{self.command.lower()}")(self.server.objects)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = handle_any

    def on_put(self, objects):
        if self.headers["If-None-Match"] and self.key in objects:
            return self.refuse(412, "PreconditionFailed")
        objects[self.key] = self.body
        self.answer()

    def on_get(self, objects):
        if self.key:
            return self.answer(objects[self.key]) if self.key in objects else self.refuse(404, "NoSuchKey")
        fields = "<Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        listed = "".join(f"<Contents><Key>{key}</Key>{fields}</Contents>" for key in objects)
        self.answer(f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    def on_post(self, objects):
        keys = re.findall("<Key>(.*?)</Key>", self.body.decode())
        if len(keys) > 1000:
            return self.refuse(400, "MalformedXML")
        for key in keys:
            objects.pop(key, None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self.answer(f"<DeleteResult>{deleted}</DeleteResult>".encode())

    def refuse(self, status, code, **headers):
        return self.answer(f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode(), status, **headers)

    def answer(self, content=b"", status=200, **headers):
        usual = {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT", "Content-Length": len(content)}
        self.send_response(status)
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def s3(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), S3) as server:
        server.objects, server.requests, server.quirk = {}, [], lambda _: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_CONFIG_FILE", "config")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def holds(program):
    start = "import pathlib\nfrom harness.remote import s3, store\nfrom harness.remote.store import Store\n"
    return python("-c", start + textwrap.dedent(program))


def test_a_part_arrives_however_slow_the_link_is(s3):
    s3.quirk = lambda request: request.command == "PUT" and time.sleep(1)
    holds("""
        store.TRANSFER_SECONDS = 0.5
        assert Store("s3://runs/a").put("part", b"content")
    """)
    assert s3.objects == {"a/part": b"content"}


def test_a_bucket_in_another_region_is_found(s3):
    def redirect(request):
        if "/eu-west-2/" not in request.headers.get("Authorization", ""):
            return request.refuse(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-2"})

    s3.quirk = redirect
    holds('assert Store("s3://runs/a").listing("records") == {}')
    s3.quirk = lambda request: request.refuse(301, "PermanentRedirect")
    holds("""
        try:
            Store("s3://runs/a").listing("records")
        except store.InputError as problem:
            assert "Set AWS_REGION" in str(problem)
        else:
            assert False
    """)


@pytest.mark.parametrize("endpoint", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"])
def test_the_profiles_region_and_endpoint_hold_with_keys_in_the_environment(s3, monkeypatch, endpoint):
    monkeypatch.delenv("AWS_ENDPOINT_URL"), monkeypatch.delenv("AWS_REGION")
    Path("config").write_text(f"[default]\nregion = eu-north-1\n{endpoint.format(s3.url)}\n")
    s3.quirk = lambda request: "/eu-north-1/" not in request.headers["Authorization"] and request.refuse(400, "Wrong")
    holds(f"""
        assert s3.options()["endpoint"] == {s3.url!r}  # before any request, which would otherwise leave this machine
        Store("s3://runs/a").put("part", b"content")
    """)
    assert s3.objects == {"a/part": b"content"}


def test_keys_that_a_login_tool_has_renewed_are_taken_up(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Path("credentials").write_text("[default]\naws_access_key_id = stale\naws_secret_access_key = made-up\n")

    def expire(request):
        if s3.objects and "=stale/" in request.headers["Authorization"]:
            return request.refuse(400, "ExpiredToken")

    s3.quirk = expire
    holds("""
        (bucket := Store("s3://runs/a")).put("first", b"")
        (file := pathlib.Path("credentials")).write_text(file.read_text().replace("stale", "renewed"))
        bucket.put("second", b"")
    """)
    assert s3.objects.keys() == {"a/first", "a/second"}


def test_a_store_that_takes_one_write_a_second_to_a_name_passes_the_probe(s3):
    written = {}

    def throttle(request):
        if request.command != "PUT":
            return False
        is_early = time.monotonic() - written.get(request.key, -9) < 1
        written[request.key] = time.monotonic()  # at worst, a write that fails counts too
        return is_early and request.refuse(429, "TooManyRequests")

    s3.quirk = throttle
    holds("""
        from harness.remote.mirror_writer import MirrorWriter
        (mirror := MirrorWriter("s3://runs/a", "me")).require_create_if_absent()
        assert mirror.claim()
    """)
    assert s3.objects.keys() == {"a/records/0000000001.json", "a/records/0000000001.backup"}


def test_a_thousand_objects_are_deleted_in_one_request(s3):
    s3.objects.update({f"a/{number}": b"" for number in range(1501)})
    holds('Store("s3://runs/a").delete([str(number) for number in range(1500)])')
    assert s3.requests == ["POST", "POST"] and s3.objects.keys() == {"a/1500"}


def test_a_request_on_a_connection_that_the_store_has_dropped_is_repeated(s3):
    s3.objects["a/part"] = b""

    def reset_the_first(request):
        if len(s3.requests) == 1:
            request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            request.rfile.close(), request.connection.close()
            return True

    s3.quirk = reset_the_first
    holds('Store("s3://runs/a").delete(["part"])')
    assert s3.requests == ["POST", "POST"] and not s3.objects


def test_a_file_that_is_gone_already_does_not_spare_the_rest_of_its_batch():
    Path("kept").touch(), Path("doomed").touch()
    holds('Store(pathlib.Path.cwd().as_uri()).delete(["gone", "doomed"])')
    assert [path.name for path in Path().iterdir()] == ["kept"]


NAMES = ["run#1", "run#2", "run", "a b", "a+b", "a;b=c&d", "[lr]{1}~*^|", "größe", "100%", "a\\b"]


@pytest.mark.parametrize("kind", ["file", pytest.param("minio", marks=pytest.mark.slow)])
def test_urls_that_differ_in_any_sign_are_different_places(kind, request):
    home = request.getfixturevalue("minio").place if kind == "minio" else Path.cwd().as_uri()
    holds(f"""
        from harness.remote.mirror import Mirror
        for name in {NAMES!r}:
            Store({home!r} + "/" + name).put("records/name", name.encode())
        for name in {NAMES!r}:
            assert Store({home!r} + "/" + name).listing("records").keys() == {{"name"}}, name
        urls = Mirror({home!r}).mirrors_inside()
        assert sorted(Store(url).get("records/name").decode() for url in urls) == sorted({NAMES!r}), urls
    """)


@pytest.mark.slow
def test_a_run_that_an_earlier_release_sent_to_a_shortened_url_is_not_overlooked(minio):
    assert "Name that URL" in holds(f"""
        import json
        from harness.remote.mirror import Mirror
        summary = dict(seal=None, frozen=[], scores=dict(), best=None)
        record = dict(format=1, number=1, writer="a", claim=1, time=0, files=dict(), checkpoints={{"0": summary}})
        Store("{minio.place}/run").put("records/0000000001.json", json.dumps(record).encode())
        assert not Mirror("{minio.place}/run%231").holds_run()
        try:
            Mirror("{minio.place}/run#1").holds_run()
        except store.InputError as problem:
            print(problem)
    """)
