import os
import sys
from pathlib import Path

import pytest

from harness.script.isolation import sandbox

from support import contents, python

CHANGES = """
import glob, os, pathlib, shutil, sqlite3, tempfile
P = pathlib.Path
P("kept").write_text("relative")
P("log").absolute().open("a").write(" and more")
P("link").write_text("through a link")
os.replace("old", "out/new")
os.remove("gone")
shutil.rmtree("tree")
os.makedirs("tree/again")
shutil.copy2("kept", "tree/again/copy")
shutil.move("folder", "moved")
os.symlink(os.path.abspath("plain"), "made")
P("made").write_text("through a new link")
with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
    file.write("atomic")
os.replace(file.name, "out/atomic")
sqlite3.connect("db").execute("create table t (x)").connection.close()
for attempt in (lambda: os.remove("gone"), lambda: os.mkdir("out"), lambda: os.rmdir("out"), lambda: open("no/x", "w")):
    try:
        attempt()
    except OSError as error:
        print(type(error).__name__)
print({str(path): path.read_bytes()[:20] for path in sorted(P().rglob("*")) if path.is_file()})
print(sorted(glob.glob("*/*")), sorted(root for root, _, _ in os.walk(".")))
"""


@pytest.fixture
def sandboxed():
    """The variables of a sandbox, with the working directory in a project that has some files."""
    Path("scratch").mkdir()
    variables = sandbox.environment_for(Path("scratch").absolute())
    for name in ("kept", "log", "old", "gone", "target", "plain", "out/other", "tree/leaf", "folder/in/deep"):
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(name)
    os.chdir("project")
    os.symlink("target", "link")
    return variables


def test_a_script_sees_its_own_changes_as_on_a_real_disk_and_the_disk_gets_none(sandboxed):
    before = contents("."), sorted(Path().rglob("*"))
    seen = python("-c", CHANGES, **sandboxed)
    assert (contents("."), sorted(Path().rglob("*"))) == before
    assert seen == python("-c", CHANGES) and contents(".") != before[0]


def test_a_write_that_goes_around_the_view_is_refused(sandboxed):
    assert "does not change your files" in python("-c", "import io; io.FileIO('kept', 'w')", status=1, **sandboxed)
    assert Path("kept").read_text() == "kept"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs rm")
@pytest.mark.parametrize("confined", [True, False])
def test_another_program_cannot_change_a_file(sandboxed, confined):
    if not confined:  # as on a system without Landlock
        startup = Path(sandboxed[sandbox.VARIABLE], "site/sitecustomize.py")
        disable = "from harness.script.isolation import landlock\nlandlock.forbid_writes_outside = lambda _: False\n"
        startup.write_text(disable + startup.read_text())
    Path("remove.py").write_text("import subprocess; subprocess.run(['rm', '-f', 'kept'], check=True)")
    python("remove.py", status=1, **sandboxed)
    assert Path("kept").exists()
