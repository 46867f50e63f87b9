import fcntl
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from runtime.hicache.format import HEADER_BYTES, KEY_BYTES, Key, depth_of
from runtime.hicache.tiers.index import DirectoryIndex, is_damage
from runtime.hicache.tiers.interface import EntryChain, ListedEntry, PutResult, TierError, admit

T = TypeVar("T")

_FOLDER = "flipserve-store"
_ENTRY_NAME = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}")
_LOCK_SECONDS, _POLL_SECONDS = 10.0, 0.002


class DirectoryBackend:
    """Keeps the page store's entries as files in a directory, which several servers may share.

    Readers need only the files, so they take no lock and write nothing. Writers take turns. A file
    is in the index before its first byte is written and until after it is gone, so a writer that is
    killed at any point leaves an index that counts too much, never too little.
    """

    def __init__(self, location: str, cap: int) -> None:
        self._location = Path(os.path.expanduser(location)).absolute()
        self._root = self._location / _FOLDER
        self._index, self._incoming = self._root / "index.sqlite", self._root / "incoming"
        self._cap = cap
        self._reconciled = False
        self._turn = threading.Lock()  # on NFS, flock does not keep a process's threads apart

    def has(self, keys: Sequence[Key]) -> list[bool]:
        return [self._size(key) is not None for key in keys]

    def get(self, keys: Sequence[Key]) -> list[memoryview | None]:
        return [self._read(key) for key in keys]

    def put(self, chain: EntryChain, entries: Mapping[Key, memoryview]) -> PutResult:
        links = chain.links()

        def change(index: DirectoryIndex) -> PutResult:
            held = {key: size for key, _ in links if (size := self._size(key)) is not None}
            kept, pages = admit(links, held, entries, self._cap)
            index.use(kept)
            victims = index.beyond(self._cap)
            self._remove(index, victims)
            new = [key for key in kept if key not in held]
            for done, key in enumerate(new):
                try:
                    self._write(key, entries[key])
                except OSError:
                    self._incoming.unlink(missing_ok=True)
                    with suppress(sqlite3.Error):  # the write's error says more
                        self._remove(index, new[done:])
                    raise
            return PutResult(pages, len(new), len(victims), index.usage())

        return self._indexed(change)

    def remove(self, keys: Sequence[Key]) -> None:
        self._indexed(lambda index: self._remove(index, keys))

    def check(self) -> None:
        if not self._location.is_dir():
            raise TierError("there is no such directory")
        if not self._root.is_dir():
            raise TierError(f"it is not a page store, as it has no {_FOLDER} folder")

    def listing(self) -> Iterator[ListedEntry]:
        return filter(None, map(self._listed, self._keys()))

    def clear(self) -> int:
        """Remove the entries. The lock stays, as a running server may be waiting for it."""
        with self._locked():
            self._drop_index()  # first, so that whoever finds this half done rebuilds it
            keys = list(self._keys())
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(key))
            for folder in self._folders():
                with suppress(OSError):  # it is not there, or holds something that is not ours
                    folder.rmdir()
            return len(keys)

    def _path(self, key: Key) -> str:
        name = key.hex()
        return f"{self._root}/{name[:2]}/{name}"

    def _folders(self) -> list[Path]:
        return [self._root / f"{byte:02x}" for byte in range(256)]

    def _keys(self) -> Iterator[Key]:
        for folder in self._folders():
            start = folder.name
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as files:
                for file in files:
                    name = file.name
                    if name.startswith(start) and _ENTRY_NAME.fullmatch(name) and file.is_file():
                        yield bytes.fromhex(name)

    def _size(self, key: Key) -> int | None:
        try:
            return os.stat(self._path(key)).st_size
        except FileNotFoundError:
            return None

    def _read(self, key: Key) -> memoryview | None:
        with suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return memoryview(file.readall())
        return None

    def _listed(self, key: Key) -> ListedEntry | None:
        with suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return ListedEntry(key, os.fstat(file.fileno()).st_size, file.read(HEADER_BYTES))
        return None

    def _write(self, key: Key, data: memoryview) -> None:
        """Write an entry, without fsync: what a power cut leaves of it fails its checksum."""
        with open(os.open(self._incoming, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as to:
            to.write(data)
        path = self._path(key)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        os.replace(self._incoming, path)

    def _remove(self, index: DirectoryIndex, keys: Sequence[Key]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                os.unlink(self._path(key))
        index.forget(keys)
        index.commit()

    def _indexed(self, change: Callable[[DirectoryIndex], T]) -> T:
        def attempt() -> T:
            with closing(DirectoryIndex(self._index)) as index:
                if not (index.complete and self._reconciled):
                    self._reconcile(index)
                return change(index)

        with self._locked():
            try:
                try:
                    return attempt()
                except sqlite3.Error as error:
                    if not is_damage(error):
                        raise
                self._drop_index()
                return attempt()
            except sqlite3.Error as error:
                raise TierError(f"its index: {error}") from None

    def _reconcile(self, index: DirectoryIndex) -> None:
        """Make the index agree with the files, which may have been copied in or deleted. A power
        cut may also have cost it its last changes. Only the names are read of files that it
        knows."""
        files, known = set(self._keys()), index.keys()
        index.forget(known - files)
        found = filter(None, map(self._listed, sorted(files - known)))
        index.adopt((key, size, depth_of(header)) for key, size, header in found)
        index.commit()
        self._reconciled = True

    def _drop_index(self) -> None:
        for path in Path(f"{self._index}-journal"), self._index:
            path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the writers' lock, make the store if need be, and remove a killed writer's file."""
        deadline = time.monotonic() + _LOCK_SECONDS
        late = TierError(f"another writer has held its lock for {_LOCK_SECONDS:g} s")
        if not self._turn.acquire(timeout=_LOCK_SECONDS):
            raise late
        try:
            if not self._root.is_dir():
                self._location.mkdir(0o700, parents=True, exist_ok=True)
                self._root.mkdir(0o700, exist_ok=True)
            with open(os.open(self._root / "lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
                while not _try_lock(lock.fileno()):
                    if time.monotonic() > deadline:
                        raise late
                    time.sleep(_POLL_SECONDS)
                self._incoming.unlink(missing_ok=True)
                yield
        finally:
            self._turn.release()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
