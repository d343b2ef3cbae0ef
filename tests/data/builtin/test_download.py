import functools
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import InputError
from harness.data.builtin import cifar10, download

from image_files import (
    as_archive,
    assert_is_the_data,
)


@pytest.fixture
def server(monkeypatch):
    """Serves the archive on loopback. `/cut` knows no ranges and hangs up; `/flaky` gives a third at a time."""
    content = as_archive(Path("served")).read_bytes()
    monkeypatch.setattr(cifar10, "MD5", hashlib.md5(content).hexdigest())
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            running.requests += 1
            start = int(self.headers["Range"][6:-1]) if self.path == "/flaky" else 0
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            third = content[start : start + len(content) // 3 + 1]
            self.wfile.write({"/cut": content[:999], "/wrong": content[::-1], "/flaky": third}.get(self.path, content))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = 0, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever).start()
        yield running
        running.shutdown()


def test_jobs_that_race_for_the_download_fetch_it_once(server):
    with ThreadPoolExecutor(3) as jobs:
        for found in jobs.map(functools.partial(cifar10.load, url=server.url), [Path("data")] * 3):
            assert_is_the_data(found)
    assert server.requests == 1


@pytest.mark.parametrize(("path", "cause"), [("/cut", "closed after 999"), ("/wrong", "MD5")])
def test_a_failed_download_says_where_the_file_goes(server, path, cause):
    with pytest.raises(InputError, match=f"(?s){cause}.*put it at .*data/{cifar10.ARCHIVE}"):
        cifar10.load(Path("data"), server.url + path)
    assert not Path("data", cifar10.ARCHIVE).exists()
    assert_is_the_data(cifar10.load(Path("data"), server.url))
    assert not list(Path("data").glob(".*.download"))


def test_a_download_that_breaks_goes_on_from_where_it_was(server):
    assert_is_the_data(cifar10.load(Path("data"), server.url + "/flaky"))
    assert server.requests == 3


def test_a_later_command_goes_on_with_a_download(server, monkeypatch):
    monkeypatch.setattr(download, "PAUSES", ())
    for _ in range(2):
        with pytest.raises(InputError, match="closed after"):
            cifar10.load(Path("data"), server.url + "/flaky")
    assert_is_the_data(cifar10.load(Path("data"), server.url + "/flaky"))
