"""Files and folders that only their user can read."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

FILE_ALL_ACCESS, SET_ACCESS, SUB_CONTAINERS_AND_OBJECTS_INHERIT = 0x1F01FF, 2, 3
SE_FILE_OBJECT, PROTECTED_DACL = 1, 0x80000004
NO_ACCESS_LISTS = (1, 50)  # ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED, as on FAT drives


def create_private_file(path: Path) -> None:
    """An empty one, unless there is one already."""
    if not path.exists():
        path.touch(0o600)
    make_private(path)


def create_private_folder(path: Path) -> None:
    """One that exists is left as it is, since it may hold what others need."""
    if not path.is_dir():
        path.mkdir(0o700, parents=True, exist_ok=True)
        make_private(path)


def make_private(path: Path) -> None:
    if sys.platform == "win32":
        _allow_only_this_user(path, ctypes.windll)
    elif (status := path.stat()).st_mode & 0o077:
        try:
            path.chmod(status.st_mode & 0o700)
        except OSError:
            if status.st_uid != os.getuid():  # its owner fails only on a drive without modes
                raise


def _allow_only_this_user(path: Path, windows: Any) -> None:
    """Windows ignores modes. This sets an access list that inherits nothing from the folder."""
    api, user = windows.advapi32, ctypes.create_unicode_buffer("CURRENT_USER")
    entry, access_list = (ctypes.c_void_p * 8)(), ctypes.c_void_p()  # EXPLICIT_ACCESS_W, ACL *
    inherited = SUB_CONTAINERS_AND_OBJECTS_INHERIT if path.is_dir() else 0
    api.BuildExplicitAccessWithNameW(entry, user, FILE_ALL_ACCESS, SET_ACCESS, inherited)
    if not (error := api.SetEntriesInAclW(1, entry, None, ctypes.pointer(access_list))):
        error = api.SetNamedSecurityInfoW(
            str(path),
            SE_FILE_OBJECT,
            ctypes.c_uint32(PROTECTED_DACL),
            None,
            None,
            access_list,
            None,
        )
        windows.kernel32.LocalFree(access_list)
    if error and error not in NO_ACCESS_LISTS:
        raise OSError(f"cannot make {path} private: Windows error {error}")
