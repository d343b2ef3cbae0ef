import functools
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import InputError
from harness.data import cifar10

from image_files import (
    as_archive,
    assert_is_the_data,
)


@pytest.fixture
def server(monkeypatch):
    """Serves the archive on loopback. `cut` makes it hang up half way."""
    content = as_archive(Path("served")).read_bytes()
    monkeypatch.setattr(cifar10, "MD5", hashlib.md5(content).hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            running.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"/cut": content[:999], "/wrong": content[::-1]}.get(self.path, content))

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
def test_a_failed_download_leaves_nothing_and_says_where_the_file_goes(server, path, cause):
    with pytest.raises(InputError, match=f"(?s){cause}.*put it at .*data/{cifar10.ARCHIVE}"):
        cifar10.load(Path("data"), server.url + path)
    assert [path.suffix for path in Path("data").iterdir()] == [".lock"]
