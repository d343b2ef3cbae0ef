"""The mirror against a real MinIO."""

import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support import (
    ROOT,
    TINY,
    Command,
    assert_same,
    harness,
    refused,
    rows,
    status,
    tiny,
    wait_until,
    waiting_process,
)

pytestmark = pytest.mark.slow


def progress(run):
    path = Path(run, ".mirror.json")
    return json.loads(path.read_text()) if path.exists() else {}


def train(folder, minio, *overrides, **options):
    words = ("train", *TINY, f"run.dir={folder}", "resume=auto", f"run.mirror={minio.place}", *overrides)
    return Command(*words, **options)


@pytest.mark.parametrize("supervised", ["true", "false"])
def test_a_frozen_machine_that_wakes_changes_no_byte_and_stops(minio, supervised):
    endless = ("trainer.epochs=99999", "checkpoint.every_steps=3", f"recovery.enabled={supervised}")
    old = train("old", minio, *endless)
    wait_until(lambda: (progress("old").get("step") or 0) > 20)
    os.killpg(old.pid, signal.SIGSTOP)
    train("new", minio, *endless, f"trainer.stop_at={len(rows('old')) + 20}").ends()
    before = minio.objects(minio.place)
    os.killpg(old.pid, signal.SIGCONT)
    assert old.ends(1).text.count("Another machine has taken over") == 1
    assert minio.objects(minio.place) == before
    assert "Another machine" in status("old")["mirror"]["problem"]
    harness("check", minio.place)


def test_an_outage_never_stops_training_and_the_same_command_completes_the_upload(minio, straight):
    command = train("run", minio, FAULTS="wait@7,wait@18")
    waiting_process(), wait_until(lambda: progress("run").get("step") == 5)
    minio.stop()
    Path("waiting").unlink()
    waiting_process(), wait_until(lambda: progress("run")["problem"])
    assert "has step 5, 10 steps behind the newest checkpoint" in harness("status", "run").text
    Path("waiting").unlink()
    assert "could not be sent" in command.ends(1).text and "Finished at step 21" in command.text
    assert "could not be sent" in train("run", minio).ends(1).text
    assert "Nothing is started" in train("empty", minio).ends(1).text and not Path("empty").exists()
    minio.start()
    train("run", minio).ends()
    assert "already finished" in train("elsewhere", minio).ends().text
    assert_same("elsewhere", straight())


def test_a_run_starts_in_an_outage_and_catches_up_after_it(minio):
    train("run", minio, "trainer.stop_at=3").ends()
    minio.stop()
    command = train("run", minio, FAULTS="wait@12")
    waiting_process(), wait_until(lambda: progress("run").get("problem"))
    minio.start()
    wait_until(lambda: progress("run")["step"] == 10)
    Path("waiting").unlink()
    assert "within reach again" in command.ends().text and status(minio.place)["state"] == "finished"


def test_a_stop_signal_to_the_whole_job_uploads_before_it_exits(minio):
    command = train("run", minio, FAULTS="wait@8")
    waiting_process()
    os.killpg(command.pid, signal.SIGTERM)
    Path("waiting").unlink()
    command.ends(128 + signal.SIGTERM)
    found = status(minio.place)
    assert found["state"] == "stopped" and found["checkpoints"][-1] == len(rows("run")) >= 8


def test_a_stop_signal_saves_locally_and_gives_up_on_a_frozen_store(minio):
    command = train("run", minio, FAULTS="wait@8")
    waiting_process(), wait_until(lambda: progress("run").get("step") == 7)  # the best step, at the epoch's end
    with minio.frozen():
        os.killpg(command.pid, signal.SIGTERM)
        Path("waiting").unlink()
        assert "could not be sent" in command.ends(1).text
    found = status("run")
    assert found["checkpoints"][-1] == 8 and "has not answered for 10 s" in found["mirror"]["problem"]


def test_bad_credentials_are_refused_before_training_and_good_ones_are_written_nowhere(minio, monkeypatch):
    text = train("run", minio, AWS_SECRET_ACCESS_KEY="a-wrong-secret").ends(2).text
    assert "SignatureDoesNotMatch" in text and "a-wrong-secret" not in text and not os.listdir()
    assert "does not exist" in refused("train", "run.mirror=s3://no-such-bucket/run")
    key, secret = (os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    profile = {"AWS_SHARED_CREDENTIALS_FILE": "profile", "AWS_CONFIG_FILE": "none"}
    assert "there are no credentials" in train("run", minio, **profile).ends(2).text
    Path("profile").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    train("run", minio, **profile).ends()
    assert not any(secret.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


class Forgetful(http.server.BaseHTTPRequestHandler):
    """An S3 that overwrites whatever the condition, as rclone's does."""

    def answer(self, content=b""):
        self.send_response(200)
        self.send_header("ETag", '"1"'), self.send_header("Content-Length", len(content)), self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.keys.add(self.path.removeprefix("/runs/"))
        self.answer()

    def do_POST(self):
        self.server.keys.clear()
        self.answer(b"<DeleteResult><Deleted><Key>a</Key></Deleted></DeleteResult>")

    def do_DELETE(self):
        self.do_POST()

    def do_GET(self):
        fields = "<Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        listed = "".join(f"<Contents><Key>{key}</Key>{fields}</Contents>" for key in self.server.keys)
        self.answer(f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass


def test_a_store_that_ignores_create_if_absent_is_refused():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forgetful) as server:
        server.keys = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        text = refused("train", "run.mirror=s3://runs/a", AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert "ignores create-if-absent" in text and not os.listdir() and not server.keys


def test_ranks_go_on_from_the_mirror(minio):
    tiny("straight", "strategy=ddp", ranks=2)
    tiny("run", "strategy=ddp", f"run.mirror={minio.place}", "trainer.stop_at=9", ranks=2)
    shutil.rmtree("run")
    assert "from step 9" in tiny("run", "strategy=ddp", f"run.mirror={minio.place}", ranks=2).text
    assert_same("run", "straight")


def test_frozen_tensors_travel_with_their_checkpoints(minio):
    frozen = ("train", "model.hidden=[600,600]", "trainer.freeze=['3']", "trainer.max_steps=6", "resume=auto")
    harness(*frozen, "run.dir=first", f"run.mirror={minio.place}", "trainer.stop_at=3")
    harness(*frozen, "run.dir=second", f"run.mirror={minio.place}")
    assert list(Path("second/checkpoints").glob("frozen-*")) and "OK" in harness("check", minio.place).text


@pytest.mark.long
def test_machines_that_vanish_at_random_moments_leave_the_same_bits_and_one_curve(minio):
    done = subprocess.run([sys.executable, ROOT / "benchmarks/vanish.py", "--kills=6"], capture_output=True, text=True)
    assert done.returncode == 0 and "bit-identical: yes" in done.stdout, done.stdout + done.stderr
