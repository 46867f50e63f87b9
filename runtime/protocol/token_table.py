from array import array
from collections.abc import Iterator
from itertools import chain

from msgspec import Struct, field

from runtime.protocol.plan import Sample

ENTRY_BYTES = 12  # of a token or an alternative: its id and its logprob
_BATCH_ENTRIES = 1024


class TokenTable(Struct):
    """Tokens and their logprobs, packed into a tenth of the memory that Python's objects take.

    Rows, one for each token, are only added, so one thread may read while another adds.
    """

    width: int = 0  # alternatives in each row
    # Row by row, the token and then its alternatives, best first.
    packed_ids: bytearray = field(default_factory=bytearray)
    packed_logprobs: bytearray = field(default_factory=bytearray)

    def __len__(self) -> int:
        return len(self.packed_logprobs) // (8 * (1 + self.width))

    def extend(self, sample: Sample) -> None:
        ids, logprobs = sample.tokens, sample.logprobs
        if sample.top_logprobs:
            self.width = len(sample.top_logprobs[0])
            rows = zip(ids, logprobs, sample.top_logprobs, strict=True)
            entries = [*chain.from_iterable([(id, logprob), *top] for id, logprob, top in rows)]
            ids, logprobs = [id for id, _ in entries], [logprob for _, logprob in entries]
        self.packed_ids += array("i", ids)
        self.packed_logprobs += array("d", logprobs)

    def ids(self, rows: range) -> list[int]:
        return self._read("i", self.packed_ids, rows)[:: 1 + self.width].tolist()

    def logprobs(self, rows: range) -> list[float]:
        return self._read("d", self.packed_logprobs, rows)[:: 1 + self.width].tolist()

    def entries(self, rows: range) -> list[list[tuple[int, float]]]:
        """For each row, the id and the logprob of its token and then of its alternatives."""
        ids = self._read("i", self.packed_ids, rows)
        flat = list(zip(ids, self._read("d", self.packed_logprobs, rows), strict=True))
        return [flat[at : at + 1 + self.width] for at in range(0, len(flat), 1 + self.width)]

    def batches(self, rows: range) -> Iterator[range]:
        """Split `rows` into runs that are quick to unpack."""
        step = _BATCH_ENTRIES // (1 + self.width)
        return (rows[at : at + step] for at in range(0, len(rows), step))

    def _read(self, kind: str, packed: bytearray, rows: range) -> array:
        values = array(kind)
        row_bytes = values.itemsize * (1 + self.width)
        values.frombytes(packed[rows.start * row_bytes : rows.stop * row_bytes])
        return values
