"""Packs a rank's pieces from the checkpoint, once each, and again where they were overwritten."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from xxhash import xxh3_128

from runtime.heap import trim_heap
from runtime.kernels.interface import Kernels, Packed
from runtime.kernels.matrix import Matrix
from runtime.models.layers.tensors import Unpacked
from runtime.models.loader import Loader
from runtime.models.pieces import Piece, Region
from runtime.models.sizes import RankSizes, aligned

PlacePiece = Callable[[Piece], Tensor]
"""Gives a piece's bytes on the device, as many as `PiecePacker.sizes` says."""


class CheckpointChangedError(Exception):
    """The checkpoint no longer gives the weights that were loaded from it."""


class PiecePacker:
    """Packs each of a rank's pieces once, and can write a private one again from the checkpoint."""

    def __init__(self, loader: Loader, kernels: Kernels, sizes: RankSizes) -> None:
        self._loader, self._kernels = loader, kernels
        self.sizes: Mapping[Region, Mapping[Piece, int]] = sizes.piece_bytes(kernels)
        self._packed: dict[Piece, list[Packed]] = {}
        self._digests: dict[Piece, list[bytes]] = {}

    def load(self, piece: Piece, place: PlacePiece) -> list[Packed]:
        """Return the operations of a piece's matrices, which are packed at the first call."""
        if piece not in self._packed:
            trim_heap()  # or what the earlier pieces were read into adds up, layer by layer
            matrices = self._loader.piece(piece)
            if piece not in self.sizes["common"]:
                self._digests[piece] = [*map(_digest, matrices)]
            self._packed[piece] = list(self._pack(matrices, place(piece)))
        return self._packed[piece]

    def repack(self, piece: Piece, memory: Tensor) -> None:
        """Write a private piece's bytes again, exactly as they were loaded, or write nothing.

        One thread at a time may call this, while another runs kernels on other memory.
        """
        try:
            matrices = self._loader.piece(piece)
        except Exception as error:  # a file may be gone, cut short, or hold any other tensors
            cause = " ".join(str(error).split())[:200]
            raise self._changed(piece, f"cannot be read again ({cause})") from error
        if [*map(_digest, matrices)] != self._digests[piece]:
            raise self._changed(piece, "changed since the boot")
        list(self._pack(matrices, memory))

    def _pack(self, matrices: list[Unpacked], memory: Tensor) -> Iterator[Packed]:
        free = memory.zero_()

        def allocate(size: int) -> Tensor:
            nonlocal free
            assert size <= len(free), "the kernels took more than they said"
            taken, free = free[:size], free[aligned(size) :]
            return taken

        for kernel, arguments in matrices:
            first = next(each for each in arguments if isinstance(each, Matrix))
            yield Packed(getattr(self._kernels, kernel)(*arguments, allocate), *first.shape)
        assert not len(free), "the kernels took less than they said"

    def _changed(self, piece: Piece, what: str) -> CheckpointChangedError:
        return CheckpointChangedError(
            f"the checkpoint's weights for {piece} {what}; put its files back as they were and "
            "POST /phase_flip, or restart the server"
        )


def _digest(unpacked: Unpacked) -> bytes:
    """Digest all that packing reads. The packed bytes are a pure function of it."""
    digest = xxh3_128()
    for matrix in (each for each in unpacked.arguments if isinstance(each, Matrix)):
        for part in (*matrix.stored().values(), matrix.bias, matrix.order):
            if part is not None:
                digest.update(f"{part.dtype}{part.shape}".encode())
                digest.update(part.flatten().view(torch.uint8).numpy().data)
    return digest.digest()
