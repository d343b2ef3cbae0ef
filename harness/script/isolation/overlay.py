"""This module gives a copy-on-write view of the file system: changes go to a scratch folder, and reads see them.

The view lives wholly on disk, so that a script's workers and its later restarts share it.
"""

import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable

MOST_LINKS = 40  # that are followed in one path, as on Linux


class Overlay:
    """An Overlay maps each path that a program names to the path that the operation should really use."""

    def __init__(self, folder: str, unprotected: Iterable[str]) -> None:
        """Keep the changes in `folder`. Whatever lies under the `unprotected` folders is written directly."""
        self._changed = os.path.join(folder, "changed")  # holds the new contents, under their absolute paths
        self._deleted = os.path.join(folder, "deleted")  # holds an empty file for each real path that is hidden
        self._unprotected = tuple(os.path.join(os.path.realpath(path), "") for path in (folder, *unprotected))
        os.makedirs(self._changed, exist_ok=True)
        os.makedirs(self._deleted, exist_ok=True)
        self._installations = {  # Python's own folders, each with the place where a change to it would be kept
            os.path.join(spelling, ""): self._copy_of(os.path.realpath(prefix))
            for prefix in (sys.prefix, sys.base_prefix)
            for spelling in (prefix, os.path.realpath(prefix))
        }

    def protects(self, path: str) -> bool:
        """Return whether a change to this absolute path could change a file of the user's."""
        if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
            return False
        return not os.path.join(path, "").startswith(self._unprotected)

    def for_reading(self, path: str, follow_link: bool = True) -> str:
        """Return where the contents of `path` are now."""
        if self._is_untouched_installation(path):
            return path
        current = self._current(self._resolve(path, follow_link))
        # A path that leads to the same place without the view stays as it was given, for `file.name` and for messages.
        folder, name = os.path.split(path)
        without_view = os.path.realpath(path) if follow_link else os.path.join(os.path.realpath(folder), name)
        return path if current == without_view else current

    def _is_untouched_installation(self, path: str) -> bool:
        """Return whether a path lies in Python's own folders, or leads to them, and nothing there has been changed.

        Importing torch looks at thousands of such paths, and resolving each would double the time of that.
        """
        as_folder = os.path.join(path, "")
        if not path or os.pardir in path:
            return False
        for installation, changes in self._installations.items():
            if as_folder.startswith(installation) or installation.startswith(as_folder):
                return not os.access(changes, os.F_OK)
        return False

    def for_writing(self, path: str, keep_contents: bool, follow_link: bool = True) -> str:
        """Return the private copy of `path` that may be changed. With `keep_contents`, it starts as the file is now."""
        resolved = self._resolve(path, follow_link)
        if not self.protects(resolved):
            return resolved
        current = self._current(resolved)
        if os.path.exists(current) and not (os.path.isfile(current) or os.path.isdir(current)):
            return current  # a pipe or a socket holds nothing that could be lost
        if not os.path.isdir(self._current(os.path.dirname(resolved))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        copy = self._copy_of(resolved)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if current != copy and os.path.lexists(current):
            if os.path.isdir(current) and not os.path.islink(current):
                os.makedirs(copy, exist_ok=True)
            elif keep_contents:
                shutil.copy2(current, copy, follow_symlinks=False)
        return copy

    def for_creating(self, path: str) -> str:
        """Return the private path for a new folder or link, or raise FileExistsError if the name is taken."""
        if os.path.lexists(self.for_reading(path, follow_link=False)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self.for_writing(path, keep_contents=False, follow_link=False)

    def is_changed(self, folder: str) -> bool:
        """Return whether anything in a folder has been written, moved or deleted in the view."""
        resolved = self._resolve(folder, follow_link=True)
        return self.protects(resolved) and os.path.isdir(self._copy_of(resolved))

    def names_in(self, folder: str) -> list[str]:
        """List the names in a folder as the view has them."""
        resolved = self._resolve(folder, follow_link=True)
        names = set(os.listdir(self._current(resolved)))
        if self.is_changed(resolved):
            names.update(os.listdir(self._copy_of(resolved)))
        return sorted(name for name in names if os.path.lexists(self._current(os.path.join(resolved, name))))

    def remove(self, path: str, kind: str) -> None:
        """Delete `path` from the view. `kind` is what it must be: a "file", an "empty folder" or a "tree"."""
        resolved = self._resolve(path, follow_link=False)
        current = self._current(resolved)
        if not os.path.lexists(current):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        is_folder = os.path.isdir(current) and not os.path.islink(current)
        if is_folder != (kind != "file"):
            code = errno.EISDIR if is_folder else errno.ENOTDIR
            raise OSError(code, os.strerror(code), path)
        if kind == "empty folder" and self.names_in(resolved):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        copy = self.for_writing(resolved, keep_contents=False, follow_link=False)
        if is_folder:
            shutil.rmtree(copy)
        elif os.path.lexists(copy) and not self.protects(copy):
            os.remove(copy)
        self._hide(resolved)

    def move(self, source: str, target: str) -> None:
        """Rename `source` to `target` in the view, replacing what is there."""
        source = self._resolve(source, follow_link=False)
        target = self._resolve(target, follow_link=False)
        if source == target:
            return
        if not os.path.islink(self._current(target)) and os.path.isdir(self._current(target)) and self.names_in(target):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
        moved = self._copy_whole(source)
        destination = self.for_writing(target, keep_contents=False, follow_link=False)
        if self.protects(moved) or self.protects(destination):
            raise PermissionError(errno.EACCES, "A rerun does not move pipes or sockets", source)
        os.replace(moved, destination)
        self._hide(source)
        self._hide(target)

    def is_protected(self, path: str, follow_link: bool = False) -> bool:
        """Return whether `path`, once its links are followed, needs the view at all."""
        return self.protects(self._resolve(path, follow_link))

    def _copy_whole(self, resolved: str) -> str:
        """Make the private copy of a file, or of a folder with all that is in it, and return its path."""
        copy = self.for_writing(resolved, keep_contents=True, follow_link=False)
        if copy != resolved and os.path.isdir(copy) and not os.path.islink(copy):
            for name in self.names_in(resolved):
                self._copy_whole(os.path.join(resolved, name))
        return copy

    def _resolve(self, path: str, follow_link: bool) -> str:
        """Return the absolute path without links. `os.path.realpath` would miss the links made in the view."""
        for _ in range(MOST_LINKS):
            folder, name = os.path.split(os.path.join(os.getcwd(), path))
            if not name and os.path.dirname(folder) == folder:
                return folder
            if folder.startswith(("/dev", "/proc")) and not self.protects(os.path.join(folder, name)):
                return os.path.join(folder, name)
            folder = self._resolve(folder, follow_link=True)
            if name in ("", os.curdir):
                return folder
            if name == os.pardir:
                return os.path.dirname(folder)
            path = os.path.join(folder, name)
            current = self._current(path)
            if not (follow_link and os.path.islink(current)):
                return path
            path = os.path.join(folder, os.readlink(current))
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)

    def _current(self, resolved: str) -> str:
        """Return the private copy if there is one or the real path is hidden, and otherwise the real path."""
        if not self.protects(resolved):
            return resolved
        copy = self._copy_of(resolved)
        if self._is_hidden(resolved):
            return copy
        if not os.path.lexists(copy):
            return resolved
        # A real folder stands for its copy, which has only the changed entries.
        return resolved if os.path.isdir(resolved) and not os.path.islink(copy) else copy

    def _copy_of(self, resolved: str) -> str:
        drive, rest = os.path.splitdrive(resolved)
        return os.path.join(self._changed, drive.strip(":\\/"), rest.lstrip(os.sep))

    def _hide(self, resolved: str) -> None:
        if self.protects(resolved) and os.path.lexists(resolved):
            with open(os.path.join(self._deleted, _marker(resolved)), "w"):
                pass

    def _is_hidden(self, resolved: str) -> bool:
        """Return whether the real path, or a folder above it, has been deleted or replaced in the view."""
        markers = os.listdir(self._deleted)
        while markers and os.path.dirname(resolved) != resolved:
            if _marker(resolved) in markers:
                return True
            resolved = os.path.dirname(resolved)
        return False


def _marker(resolved: str) -> str:
    return hashlib.blake2b(os.fsencode(os.path.normcase(resolved)), digest_size=16).hexdigest()
