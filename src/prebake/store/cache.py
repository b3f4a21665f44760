"""The cache that the processes of one machine share."""

import os
import tempfile


def machine_cache() -> str:
    """The folder for layouts and downloaded chunks. Deleting it loses nothing."""
    if chosen := os.environ.get("PREBAKE_CACHE"):
        return os.path.abspath(chosen)
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "prebake")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        pass
    return folder if os.access(folder, os.W_OK) else os.path.join(tempfile.gettempdir(), f"prebake-{os.getuid()}")


class ChunkCache:
    def __init__(self, folder: str | None = None, limit: int | None = None) -> None:
        self.folder = folder or machine_cache()
        self.limit = limit or 20 * 10**9
