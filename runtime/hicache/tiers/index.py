import os
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

from runtime.hicache.format import Key
from runtime.hicache.tiers.interface import TierUsage

# Other releases share this file: a different schema needs a different table.
_SCHEMA = """
BEGIN;
CREATE TABLE entries (key BLOB PRIMARY KEY, size INT NOT NULL, used INT NOT NULL) WITHOUT ROWID;
CREATE INDEX by_use ON entries (used);
CREATE TABLE totals (entries INT NOT NULL, bytes INT NOT NULL);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON entries
    BEGIN UPDATE totals SET entries = entries + 1, bytes = bytes + new.size; END;
CREATE TRIGGER removed AFTER DELETE ON entries
    BEGIN UPDATE totals SET entries = entries - 1, bytes = bytes - old.size; END;
CREATE TRIGGER resized AFTER UPDATE OF size ON entries WHEN new.size != old.size
    BEGIN UPDATE totals SET bytes = bytes + new.size - old.size; END;
COMMIT;
"""
_SET = """INSERT INTO entries VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET size = excluded.size, used = excluded.used"""


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the index is damaged. A new index would meet a fault of the disk too."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    return code in (
        sqlite3.SQLITE_CORRUPT,
        sqlite3.SQLITE_NOTADB,
        sqlite3.SQLITE_ERROR,  # such as a missing table
        sqlite3.SQLITE_CONSTRAINT,
    )


class DirectoryIndex:
    """A SQLite index of the sizes of a directory's entries and the order of their use.

    It is only opened under the directory's lock, and can always be made again from the files.
    Changes last from `commit` on.
    """

    def __init__(self, path: Path) -> None:
        # SQLite would let others read the file. Its journal takes the file's mode.
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._db = sqlite3.connect(path, timeout=1)
        try:
            # The journal alone survives a killed process; what a power cut breaks is rebuilt.
            self._db.execute("PRAGMA synchronous = OFF")
            if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                self._db.executescript(_SCHEMA)
            self.complete = self._db.execute("PRAGMA user_version").fetchone() == (1,)
        except sqlite3.Error:
            self._db.close()
            raise

    def keys(self) -> set[Key]:
        return {key for (key,) in self._db.execute("SELECT key FROM entries")}

    def usage(self) -> TierUsage:
        totals = self._db.execute("SELECT entries, bytes FROM totals").fetchone()
        if totals is None:
            raise sqlite3.DatabaseError("the totals are lost")
        return TierUsage(*totals)

    def adopt(self, found: Iterable[tuple[Key, int, int]]) -> None:
        """Complete the index with the key, size and depth of each file that it lacks. These count
        as older than all others, the deepest as the oldest."""
        self._db.executemany(_SET, ((key, size, -depth) for key, size, depth in found))
        self._db.execute(
            "UPDATE totals SET (entries, bytes) = "
            "(SELECT count(*), coalesce(sum(size), 0) FROM entries)"
        )
        self._db.execute("PRAGMA user_version = 1")

    def use(self, sizes: Mapping[Key, int]) -> None:
        """Mark these as the newest entries, and the first of them as the newest of all."""
        (newest,) = self._db.execute("SELECT max(used) FROM entries").fetchone()
        top = max(newest or 0, 0) + len(sizes)
        rows = ((key, size, top - at) for at, (key, size) in enumerate(sizes.items()))
        self._db.executemany(_SET, rows)

    def beyond(self, cap: int) -> list[Key]:
        """Return the oldest entries, without which the rest keep to the cap."""
        keys, excess = [], self.usage().bytes - cap
        rows = self._db.execute("SELECT key, size FROM entries ORDER BY used")
        while excess > 0:
            row = rows.fetchone()
            if row is None or not isinstance(row[0], bytes) or not isinstance(row[1], int):
                raise sqlite3.DatabaseError("the entries do not add up to the totals")
            keys.append(row[0])
            excess -= row[1]
        rows.close()
        return keys

    def forget(self, keys: Iterable[Key]) -> None:
        self._db.executemany("DELETE FROM entries WHERE key = ?", ((key,) for key in keys))

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()
