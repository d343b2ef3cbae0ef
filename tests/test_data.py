import functools
import hashlib
import http.server
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import InputError
from harness.config import schema
from harness.data import cifar10, fashion_mnist, order, sources
from harness.data.images import Images, Labelled

from image_files import (
    LABELS,
    NOWHERE,
    PIXELS,
    as_archive,
    as_batches,
    as_binary,
    as_idx,
    as_images,
    assert_is_the_data,
)
from support import assert_same, column, harness, refused


@pytest.mark.parametrize("form", [as_batches, as_binary, as_archive, as_images])
def test_every_form_of_cifar10_gives_the_same_images_from_its_folder_or_the_parent(form):
    root = Path("mes données")
    path = form(root)
    before = sorted(root.rglob("*"))
    assert_is_the_data(cifar10.load(path, NOWHERE))
    assert_is_the_data(cifar10.load(root, NOWHERE))
    assert sorted(root.rglob("*")) == before  # so the folder may be read-only


def test_stray_files_upper_case_grey_and_rgba_just_work():
    folder = as_images(Path()) / "train" / "class 0"
    for stray in (folder / "Thumbs.db", folder / "._00.png", folder.parent / "README.txt"):
        stray.write_text("not an image")
    (folder.parent / ".ipynb_checkpoints").mkdir()
    (folder / "00.png").rename(folder / "00.PNG")
    Image.fromarray(PIXELS[1]).convert("RGBA").save(folder / "01.png")
    Image.fromarray(PIXELS[2, :, :, 0]).save(folder / "02.png")
    found = cifar10.load(Path(), NOWHERE).train.pixels
    assert len(found) == 50 and np.array_equal(found[:2], PIXELS[:2])
    assert np.array_equal(found[2], PIXELS[2][:, :, [0, 0, 0]])


def test_images_are_decoded_once_and_an_unreadable_one_is_named(capsys):
    folder = as_images(Path())
    cifar10.load(folder, NOWHERE)
    assert "Decoding 50 images" in capsys.readouterr().out
    cifar10.load(folder, NOWHERE)
    assert "Decoding" not in capsys.readouterr().out
    for cached in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.safetensors"):
        cached.write_bytes(cached.read_bytes()[:-5] + b"wrong")
    assert_is_the_data(cifar10.load(folder, NOWHERE))
    (folder / "train/class 1/07.png").write_text("oops")
    with pytest.raises(InputError, match=r"class 1/07\.png"):
        cifar10.load(folder, NOWHERE)


def test_a_batch_that_asks_to_run_code_is_refused():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    (as_batches(Path()) / "data_batch_2").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(InputError, match=r"data_batch_2 .* asks to run"):
        cifar10.load(Path(), NOWHERE)
    assert not Path("sprung").exists()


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


def test_fashion_mnist_is_read_from_idx_files():
    found = fashion_mnist.load(as_idx(Path("fashion-mnist")).parent, NOWHERE)
    assert np.array_equal(found.test.pixels, PIXELS[50:, :28, :28, :1])
    assert np.array_equal(found.train.labels, LABELS[:50])


@pytest.mark.parametrize(
    "experiment", ["mlp_cifar10", "mlp_fashion_mnist", "resnet20_cifar10", "resnet50_cifar10", "resnet50_cifar10_224"]
)
def test_each_image_experiment_trains(experiment):
    (as_idx if "fashion" in experiment else as_binary)(Path("data"))
    harness("train", f"experiment={experiment}", "data.batch_size=2", "trainer.stop_at=1", "run.dir=run")
    assert 6 < column("run")[0] < 8.5 if "224" in experiment else 1 < column("run")[0] < 5


def test_an_image_run_resumes_from_another_form_of_the_data_and_not_from_other_data():
    as_binary(Path("data")), as_images(Path("other"))
    recipe = ("train", "experiment=resnet20_cifar10", "data.batch_size=8", "trainer.epochs=2", "resume=auto")
    harness(*recipe, "run.dir=straight")
    harness(*recipe, "run.dir=run", "trainer.stop_at=4")
    harness(*recipe, "run.dir=run", "trainer.stop_at=9", "data.root=other")
    Image.fromarray(PIXELS[1]).save("other/pictures/train/class 0/00.png")
    assert "The data is not what" in refused(*recipe, "run.dir=run", "data.root=other")
    harness(*recipe, "run.dir=run")
    assert_same("run", "straight")


def images(**changes):
    options = {"size": 32, "crop": 3, "flip": True, "mean": [0.1, 0.2, 0.3], "std": [0.5], **changes}
    unused = dict.fromkeys(["batch_size", "drop_last", "val_fraction", "root", "workers", "url"])
    return Images(Labelled(PIXELS, LABELS), schema.Images(**options, **unused), 0, torch.device("cpu"))


def test_augmentation_is_a_shift_and_a_mirror_that_follow_from_epoch_and_index():
    def batch(indices, epoch):
        return next(images().batches(np.array(indices), [slice(0, len(indices))], epoch))[0]

    padded = torch.from_numpy(np.pad(PIXELS, ((0, 0), (3, 3), (3, 3), (0, 0)))).permute(0, 3, 1, 2)
    padded = (padded / 255 - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    moves = set()
    for image, source in zip(batch(range(60), 0), padded, strict=True):
        crops = {(top, left): source[:, top : top + 32, left : left + 32] for top in range(7) for left in range(7)}
        crops.update({(*corner, "mirrored"): crop.flip(2) for corner, crop in crops.items()})
        (move,) = [move for move, crop in crops.items() if torch.allclose(image, crop, atol=1e-5)]
        moves.add(move)
    assert len(moves) > 30 and {len(move) for move in moves} == {2, 3}
    assert torch.equal(batch([5, 9], 0)[1], batch([9], 0)[0])
    assert not torch.equal(batch(range(9), 0), batch(range(9), 1))
    assert torch.allclose(batch(range(60), None), padded[:, :, 3:35, 3:35], atol=1e-5)


class Summing(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randn(300_000).sum()


def test_a_large_sum_in_a_dataset_has_the_same_bits_with_and_without_workers():
    torch.set_num_threads(2)
    try:
        made = [next(sources.of_dataset(Summing(), 0, n).batches(np.arange(4), [slice(0, 4)], 0)) for n in (0, 1)]
    finally:
        torch.set_num_threads(1)
    assert torch.equal(*made)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9))
def test_the_ranks_shares_make_up_the_batch(size, ranks, most):
    shares = [order.shares(slice(7, 7 + size), rank, ranks, most) for rank in range(ranks)]
    counted = [(span, weight) for share in shares for span, weight in share if weight]
    assert len({len(share) for share in shares}) == 1
    assert [index for span, _ in counted for index in range(span.start, span.stop)] == list(range(7, 7 + size))
    assert all(weight == (span.stop - span.start) / size and span.stop - span.start <= most for span, weight in counted)


@given(st.integers(9, 40), st.integers(1, 9), st.booleans(), st.integers(0, 8))
def test_the_position_of_a_step_is_where_walking_the_batches_leads(count, size, drop_last, offset):
    batching, origin = order.Batching(count, size, drop_last), order.Position(100, 2, offset)
    walked = [(epoch, span.start) for epoch in (2, 3, 4) for span in batching.spans(offset * (epoch == 2))]
    derived = [batching.position(100 + done, origin) for done in range(len(walked))]
    assert [(one.epoch, one.offset) for one in derived] == walked
    assert batching.steps_by(5, origin) == 100 + len(walked)
