"""What a checkpoint's config says about its model, in one form for every family."""

from dataclasses import dataclass, replace

from runtime.layout import GRANULE, Axis, Geometry


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    dim: int  # the leading channels of a head that rotate
    scaling: Llama3Scaling | None


@dataclass(frozen=True)
class AttentionSpec:
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    rope: RopeSpec
    qk_norm: bool
    gated: bool  # the output is multiplied by the sigmoid of a gate projected beside the query
    qkv_bias: bool
    out_bias: bool

    @property
    def widths(self) -> tuple[int, int]:
        """Channels of one KV head that go into attention, and that come out of it."""
        queries = self.group * self.head_dim
        return (2 if self.gated else 1) * queries + 2 * self.head_dim, queries


@dataclass(frozen=True)
class GdnSpec:
    key_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False  # the checkpoint joins its projections, with a head's rows together

    @property
    def conv_channels(self) -> int:
        """Channels of one key head: [q | k | its value heads]."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def widths(self) -> tuple[int, int]:
        """Channels of one key head that go into the mixer, and that come out of it."""
        values = self.group * self.value_dim
        return self.conv_channels + values + 2 * self.group, values


@dataclass(frozen=True)
class ExpertSpec:
    layers: frozenset[int]  # the others have a plain MLP
    total: int
    top_k: int
    renormalise: bool  # the weights of the chosen experts add up to 1
    columns: int  # of each expert
    shared_columns: int  # of the expert that every token uses; 0 if there is none


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    mixers: tuple[Axis, ...]  # per layer: KV_HEAD for attention, STATE_HEAD for Gated DeltaNet
    hidden: int
    mlp_columns: int  # 0 if every layer has experts
    mlp_bias: bool
    vocabulary: int
    context_length: int
    norm_eps: float
    zero_centred_norms: bool  # the checkpoint stores each norm's weight minus one
    tied: bool
    attention: AttentionSpec
    gdn: GdnSpec | None  # None proves the model dense
    draft_head: bool = False  # the last of `mixers` is the draft head's layer, and not the model's
    experts: ExpertSpec | None = None
    column_group: int = GRANULE  # a multiple of every group of MLP columns that shares a scale
    # The most tokens that some layer attends to, if that is less than `context_length`. No kernel
    # applies it, so no sequence may be longer.
    window: int | None = None

    def with_draft_head(self) -> "ModelSpec":
        """As one more layer, the head is split, cached, moved and stored like any other."""
        experts = self.experts
        if experts:
            experts = replace(experts, layers=experts.layers | {len(self.mixers)})
        return replace(self, mixers=(*self.mixers, Axis.KV_HEAD), draft_head=True, experts=experts)

    def experts_in(self, layer: int) -> ExpertSpec | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def mixer(self, axis: Axis) -> AttentionSpec | GdnSpec:
        return self.gdn if self.gdn and axis is Axis.STATE_HEAD else self.attention

    @property
    def geometry(self) -> Geometry:
        heads = {
            Axis.KV_HEAD: self.attention.kv_heads,
            Axis.STATE_HEAD: self.gdn.key_heads if self.gdn else 0,
        }
        # Like the output head, every matrix has `hidden` on one side; these are the other sides.
        layers = [
            heads[axis] * sum(self.mixer(axis).widths) + 3 * self._all_columns(layer)
            for layer, axis in enumerate(self.mixers)
        ]
        experts = self.experts
        return Geometry(
            mixers=self.mixers,
            kv_heads=heads[Axis.KV_HEAD],
            state_heads=heads[Axis.STATE_HEAD],
            mlp_columns=self.mlp_columns,
            vocabulary=self.vocabulary,
            head_layers=self.vocabulary * len(layers) / sum(layers),
            draft_head=self.draft_head,
            experts=experts.total if experts else 0,
            expert_layers=experts.layers if experts else frozenset(),
            shared_columns=experts.shared_columns if experts else 0,
            column_group=self.column_group,
        )

    def _all_columns(self, layer: int) -> int:
        if experts := self.experts_in(layer):
            return experts.total * experts.columns + experts.shared_columns
        return self.mlp_columns
