"""Reads a config's rope, in any of the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from runtime.errors import BootError
from runtime.models.fields import RESTORE, Positive, convert, without_nulls
from runtime.models.spec import Llama3Scaling, RopeSpec


class _Sections(Struct):
    """The objects of a config that may hold the rope's fields."""

    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


class _Rope(Struct):
    """The fields of any rope. mrope_section is left out: on text its three axes coincide."""

    rope_theta: Positive
    rope_type: str = "default"
    partial_rotary_factor: Positive = 1.0


def read_rope(text: Mapping[str, Any], defaults: Mapping[str, Any], head_dim: int) -> RopeSpec:
    """Only a family with a default for partial_rotary_factor may rotate part of a head."""
    # The precedence is transformers': rope_scaling replaces rope_parameters, whose entries
    # override all the fields beside it but one.
    sections = convert(text, _Sections)
    section = sections.rope_scaling or sections.rope_parameters
    if nested := [name for name, value in section.items() if isinstance(value, dict)]:
        raise BootError(
            f"rope_parameters per layer type ({nested[0]!r}) are not supported; "
            "use a model with one rope for all layers"
        )
    values = {**defaults, **without_nulls({**text, "rope_type": section.get("type"), **section})}
    if (original := "original_max_position_embeddings") in text:
        values[original] = text[original]
    rope = convert(values, _Rope)
    share = rope.partial_rotary_factor
    if share != 1 and "partial_rotary_factor" not in defaults:
        raise BootError(f"partial_rotary_factor must be 1 for this architecture; {RESTORE}")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise BootError(
            f"head_dim {head_dim} with partial_rotary_factor {share} rotates {dim} channels, "
            f"which are not whole pairs within a head; {RESTORE}"
        )
    return RopeSpec(rope.rope_theta, dim, _scaling(rope.rope_type, values))


def _scaling(kind: str, values: Mapping[str, Any]) -> Llama3Scaling | None:
    if kind == "default":
        if "factor" in values and "rope_type" not in values:
            raise BootError(f"the rope has a scaling factor but no rope_type; {RESTORE}")
        return None
    if kind != "llama3":
        raise BootError(
            f"rope type {kind!r} is not supported; use a model with 'default' or 'llama3' rope"
        )
    scaling = convert(values, Llama3Scaling)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise BootError(f"high_freq_factor must not be below low_freq_factor; {RESTORE}")
    return scaling
