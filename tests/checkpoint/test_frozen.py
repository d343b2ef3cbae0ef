import shutil
from pathlib import Path

from harness.checkpoint import frozen

from support import assert_same, checkpoints, flip_bit, harness, manifest, tensors, tiny

WIDE = ("model=mlp", "model.hidden=[1499,8]", "trainer.freeze=[1]", "trainer.ema=0.5", "checkpoint.keep_last=9")


def test_frozen_tensors_are_stored_once_and_any_one_of_their_files_may_be_lost(straight):
    tiny("paused", *WIDE, "trainer.stop_at=9")
    (folder,) = Path("paused/checkpoints").glob("frozen-*")
    assert not {"model/1.weight", "ema/1.weight"} & tensors("paused").keys() and "model/3.weight" in tensors("paused")
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1.13 * 4 * 193 * 1499
    for name, spoil in {frozen.NAMES[7]: Path.unlink, frozen.NAMES[8]: lambda path: flip_bit(path, -1)}.items():
        shutil.copytree("paused", run := Path(name).stem)
        spoil(Path(run, "checkpoints", folder.name, name))
        assert name in harness("check", run, status=1).text
        assert "made anew" in tiny(run, *WIDE).text
        assert_same(run, straight(*WIDE))
        harness("check", run, "--replay")


def test_two_lost_files_are_named():
    tiny("run", *WIDE, "trainer.stop_at=1")
    for path in sorted(Path("run/checkpoints").glob("frozen-*/*"))[:2]:
        path.unlink()
    assert "frozen tensors are lost" in tiny("run", *WIDE, status=1).text


def test_a_frozen_tensor_that_changes_after_all_goes_back_into_each_checkpoint():
    Path("teacher.py").write_text("""
import mine, torch
class Net(mine.Net):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Parameter(torch.zeros(300_000), requires_grad=False)
    def forward(self, x):
        self.teacher.data += self.training
        return super().forward(x)
""")
    tiny("run", "model._target_=teacher.Net", "checkpoint.keep_last=1", "checkpoint.keep_best=0")
    assert tensors("run")["model/teacher"][0] == 21 and not manifest("run")["frozen"]
    assert list(Path("run/checkpoints").iterdir()) == checkpoints("run")
