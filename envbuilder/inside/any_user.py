"""Let Python work for a user that the image does not know, and under a read-only root.

torch asks for the user's name, and DeepSpeed and triton write to the home folder as they are imported. An ENV
could not say this: it would also move a home that works, and give all users of a cluster node one name.
"""

import os


def _is_mine(folder: str) -> bool:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        return os.lstat(folder).st_uid == os.getuid()  # Apptainer shares /tmp with the node's other users
    except OSError:
        return False


def on_start() -> None:
    uid = os.getuid()
    if not (os.environ.get("USER") or os.environ.get("LOGNAME")):
        import pwd

        try:
            pwd.getpwuid(uid)
        except KeyError:
            os.environ["USER"] = f"uid{uid}"
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        for scratch in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm"):
            if _is_mine(f"{scratch}/home-{uid}"):
                os.environ["HOME"] = f"{scratch}/home-{uid}"
                return
