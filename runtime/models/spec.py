"""A model as a list of layer specs, in one form for every family."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from runtime.errors import BootError
from runtime.layout import GRANULE, Axis, Geometry, Layout
from runtime.models.layers.block import BlockSpec, LayerSpec, MixerSpec
from runtime.models.layers.tensors import Tensors, TensorSpec, linear
from runtime.models.rope_spec import RopeSpec

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"  # outside the decoder, so never stored with a prefix
DRAFT_HEAD = "mtp."  # likewise; its one layer is keyed as the decoder's last
DRAFT_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
LAYER_SCALE = "layer_scalar"


@dataclass(frozen=True)
class StreamSpec:
    """Describes what a model does to its residual stream, besides adding its blocks to it."""

    scaled_embedding: bool = False  # by the root of the hidden size
    output_norms: bool = False  # each block's sum is normed before it is added
    scaled_layers: bool = False  # each layer ends by multiplying the stream by a stored number
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)

    def norms(self, block: BlockSpec) -> tuple[str, ...]:
        """The layer's modules that norm a block's input, and then its output if any does."""
        if not self.output_norms:
            return (block.norm,)
        if isinstance(block, MixerSpec):
            return block.norm, "post_attention_layernorm"
        return "pre_feedforward_layernorm", "post_feedforward_layernorm"

    def identity(self) -> dict[str, object]:
        """The traits that are in use, as for `BlockSpec.identity`."""
        names = "scaled_embedding", "output_norms", "scaled_layers", "logit_cap"
        return {name: value for name in names if (value := getattr(self, name))}


@dataclass(frozen=True)
class ModelSpec:
    """Describes a model: its layers, and the sizes and traits that they share."""

    architecture: str
    layers: tuple[LayerSpec, ...]
    hidden: int
    vocabulary: int
    context_length: int
    norm_eps: float
    zero_centred_norms: bool  # the checkpoint stores each norm's weight minus one
    tied: bool
    rope: RopeSpec  # of the mixers that have none of their own
    draft_layer: LayerSpec | None = None  # that of a draft head, if the model can have one
    draft_head: bool = False  # the last of `layers` is the draft head's, and not the model's
    column_group: int = GRANULE  # a multiple of every group of MLP columns that shares a scale
    # A window or attention chunk that no layer applies, if it is less than `context_length`. No
    # sequence may be longer.
    window: int | None = None
    stream: StreamSpec = StreamSpec()
    overflows_float16: bool = False  # its activations pass 65,504 on ordinary text

    def with_draft_head(self) -> "ModelSpec":
        """Append the draft head's layer, to be split, cached, moved and stored like any other."""
        assert self.draft_layer is not None
        return replace(self, layers=(*self.layers, self.draft_layer), draft_head=True)

    def as_stored(self, has: Callable[[str], bool]) -> "ModelSpec":
        """Settle the form of each block's tensors, by which keys a checkpoint has."""
        layers = (
            LayerSpec(mixer.as_stored(index, has), feed_forward.as_stored(index, has))
            for index, (mixer, feed_forward) in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def within(self, tokens: int) -> "ModelSpec":
        """The model for requests of at most so many tokens. If none outgrows its windows, and all
        its attention is then alike, that is paged like any other."""
        layers = tuple(LayerSpec(mixer.within(tokens), rest) for mixer, rest in self.layers)
        return replace(self, layers=layers) if len({mixer for mixer, _ in layers}) == 1 else self

    def cut_to_window(self) -> "ModelSpec":
        """The model for sequences that fit its narrowest window, which becomes `window`."""
        widths = {mixer.reach for mixer, _ in self.layers if mixer.reach}
        if not widths:
            return self
        width = min(*widths, self.window or self.context_length)
        if (cut := self.within(width)) is self:
            raise BootError(
                "a model whose windowed and full layers differ cannot score tokens; choose another "
                "--sparse-prefill-draft"
            )
        return replace(cut, window=width)

    def blocks(self) -> dict[BlockSpec, list[int]]:
        """Each distinct block with the layers that have it. The draft layer's may have none."""
        return {
            block: [index for index, layer in enumerate(self.layers) if block in layer]
            for each in dict.fromkeys((*self.layers, self.draft_layer or ()))
            for block in each
        }

    @cached_property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """The distinct ropes, in the order of their columns in a batch's cosines."""
        own = (layer.mixer.rope for layer in self.layers if layer.mixer.rope)
        return tuple(dict.fromkeys((self.rope, *own)))

    def rotary_columns(self, own: RopeSpec | None) -> tuple[int, int, int]:
        """The `RotaryColumns` of a mixer with this rope, or with the model's."""
        rope = own or self.rope
        first, pairs = sum(it.columns for it in self.ropes[: self.ropes.index(rope)]), rope.dim // 2
        return pairs, first + rope.columns - pairs, first

    def tensors(self) -> Tensors:
        """The tensors that a checkpoint must hold, named without the family's prefix."""
        hidden, norm = self.hidden, TensorSpec((self.hidden,))
        tensors = linear(EMBEDDING.removesuffix(".weight"), self.vocabulary, hidden)
        for index, layer in enumerate(self.layers):
            for block in layer:
                tensors |= block.tensors(index, hidden)
                tensors |= {f"layers.{index}.{it}.weight": norm for it in self.stream.norms(block)}
            if self.stream.scaled_layers:
                tensors[f"layers.{index}.{LAYER_SCALE}"] = TensorSpec((1,))
        tensors["norm.weight"] = norm
        if not self.tied:
            tensors[HEAD] = tensors[EMBEDDING]
        if self.draft_head:
            tensors |= linear(f"{DRAFT_HEAD}fc", hidden, 2 * hidden)
            tensors |= {f"{DRAFT_HEAD}{name}.weight": norm for name in DRAFT_NORMS}
        return tensors

    @cached_property
    def geometry(self) -> Geometry:
        layers = tuple(
            tuple(split for block in layer for split in block.splits(self.column_group))
            for layer in self.layers
        )
        rows = sum(split.size * split.rows for layer in layers for split in layer)
        head_layers = self.vocabulary * len(layers) / rows
        return Geometry(layers, self.vocabulary, head_layers, self.draft_head)

    def block(self, layer: int, axis: Axis) -> BlockSpec:
        """The block of a layer that ranks divide along this axis."""
        mixer, feed_forward = self.layers[layer]
        return mixer if axis is mixer.axis else feed_forward

    def shares(self, block: BlockSpec, layout: Layout, layer: int, rank: int) -> dict[Axis, range]:
        """What a rank owns of a block, for each axis of which it owns anything."""
        axes = (split.axis for split in block.splits(self.column_group))
        return {axis: share for axis in axes if (share := layout.share(axis, layer, rank))}

    def active_parameters(self, layout: Layout, rank: int) -> int:
        """The parameters of a rank's matrices, but of routed ones only an average token's."""
        rows = sum(
            len(layout.share(axis, layer, rank)) * unit_rows * (top_k or size) // size
            for layer in layout.layers(rank)
            for axis, size, _, unit_rows, top_k in self.geometry.layers[layer]
        )
        first, last = layout.stage(rank) == 0, layout.stage(rank) == layout.pp - 1
        rows += len(layout.vocabulary(rank)) * ((first or last) if self.tied else first + last)
        return rows * self.hidden
