"""A checkpoint's own draft head, on one rank of the last stage.

From a token and the model's hidden state before it, one more layer guesses the next token. That
pair is cached in the token's own row, so a page's tokens decide all its bytes. The first token
has no hidden state before it, and is paired with zeros.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.layout import Axis, Layout
from runtime.models.decoder import CacheViews, Decoder, RecordInput, WaitForWeights


class LastHidden:
    """Keeps each sequence's last hidden state in its state slot, for the draft head to read."""

    def __init__(self, layout: Layout, rank: int, views: CacheViews, hidden: int) -> None:
        layer, all_heads = layout.geometry.last_state_layer, layout.geometry.size(Axis.STATE_HEAD)
        heads, width = layout.share(Axis.STATE_HEAD, layer, rank), -(-hidden // all_heads)
        self._cells = views(layer)["hidden"] if heads else None  # [slots + scratch, heads, width]
        self._own = slice(heads.start * width, heads.stop * width)
        self._hidden, self._padded = hidden, all_heads * width

    def share(self, batch: Batch) -> Tensor:
        """Read each sequence's hidden state, with zeros in the other ranks' parts."""
        whole = torch.zeros(len(batch.slots), self._padded, device=batch.slots.device)
        if self._cells is not None:
            own = self._cells.index_select(0, batch.slots).flatten(1)
            whole[:, self._own] = torch.where(batch.past[:, None] > 0, own, 0.0)
        return whole[:, : self._hidden].contiguous()

    def write(self, hidden: Tensor, batch: Batch) -> None:
        """Store rows of [tokens, hidden] in their slots, and all others in the scratch slot."""
        if (cells := self._cells) is None:
            return
        padded = F.pad(hidden, (0, self._padded - self._hidden))
        own, scratch = padded[:, self._own].unflatten(1, cells.shape[1:]), len(cells) - 1
        cells.index_copy_(0, torch.where(batch.captures < 0, scratch, batch.captures).long(), own)
        slots = batch.slots
        if batch.tentative is not None:
            slots = torch.where(batch.tentative > 0, scratch, slots)
        cells.index_copy_(0, slots.long(), own.index_select(0, batch.starts[1:] - 1))


class DraftHead:
    """Proposes draft tokens with the checkpoint's own multi-token prediction (MTP) layer."""

    def __init__(self, model: Decoder, layout: Layout, rank: int) -> None:
        assert model.shard.draft_head is not None
        self.last_hidden = LastHidden(layout, rank, model.views, model.width)
        self._own = own = model.shard.draft_head
        # It shares the model's embedding and output head.
        shard = replace(model.shard, layers=[own.layer], final_norm=own.norm)
        self._decoder = replace(model, shard=shard)

    def follow(
        self,
        tokens: Tensor,
        hidden: Tensor,
        batch: Batch,
        wait: WaitForWeights,
        record: RecordInput | None,
    ) -> None:
        """Cache a batch that the model has run. hidden: float32, after each of its tokens."""
        if record is not None:
            record(hidden)
        before = self.last_hidden.share(batch)
        self._decoder.group.all_reduce(before)
        before = hidden.roll(1, 0).index_copy_(0, batch.starts[:-1].long(), before)
        self.last_hidden.write(hidden, batch)
        self._decoder.extend_cache(self._join(tokens, before, wait), batch, wait)

    def guess(
        self, tokens: Tensor, before: Tensor, batch: Batch, wait: WaitForWeights
    ) -> tuple[Tensor, Tensor]:
        """Run one more token a sequence. Returns the logits of the next, and a hidden state that
        stands in for the model's when that one is run in turn."""
        decoder = self._decoder
        residual = decoder.forward(self._join(tokens, before, wait), batch, wait)
        return decoder.logits(residual, wait), decoder.hidden(residual).float()

    def _join(self, tokens: Tensor, before: Tensor, wait: WaitForWeights) -> Tensor:
        own, embedded = self._own, self._decoder.embed(tokens, wait)
        wait("head")
        normed = own.embedding_norm(embedded, None), own.hidden_norm(before, None)
        return own.join(torch.cat(normed, 1)).float()
