import time

from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.api.detokenizer import IncrementalDetokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)


def stream(chunks, stops=(), keep_stop=False, min_tokens=0):
    reply, pieces = IncrementalDetokenizer(stops, keep_stop, min_tokens), []
    for chunk in chunks:
        pieces.append(reply.push(chunk))
        if reply.matched is not None:
            break
    return [*pieces, reply.flush()], reply.matched


def cut(data, points):
    edges = [0, *sorted(points), len(data)]
    return [data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


def by_definition(text, stops, keep_stop, immune):
    for end in range(immune + 1, len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@seeded
@given(
    text=st.text("abé🙂", max_size=16),
    stops=st.lists(st.text("abé🙂", min_size=1, max_size=4), max_size=3),
    points=st.lists(st.integers(0, 40)),
    keep_stop=st.booleans(),
    least=st.integers(0, 3),
)
def test_text_ends_at_the_first_stop_after_min_tokens_however_its_bytes_are_cut(
    text, stops, points, keep_stop, least
):
    chunks = cut(text.encode(), points)
    pieces, matched = stream(chunks, stops, keep_stop, least)
    immune = len(b"".join(chunks[:least]).decode(errors="ignore"))
    assert ("".join(pieces), matched) == by_definition(text, stops, keep_stop, immune)


def test_a_stop_that_came_too_early_stays_text_while_it_is_held_for_another():
    assert stream([b"ab", b"x", b"b"], ["b", "abc"], min_tokens=1) == (["", "abx", "", ""], "b")


@seeded
@given(data=st.binary(max_size=12), points=st.lists(st.integers(0, 12)))
def test_invalid_bytes_are_replaced_as_in_one_piece(data, points):
    assert "".join(stream(cut(data, points))[0]) == data.decode(errors="replace")


def test_only_what_may_begin_a_stop_is_held_and_only_while_it_may():
    pieces, _ = stream([b"one <e", b"n", b"t> two <"], ["<end>"])
    assert pieces == ["one ", "", "<ent> two ", "<"]


def test_a_long_reply_that_always_nearly_stops_takes_linear_time():
    def seconds(tokens):
        start = time.process_time()
        stream([b"aaaa"] * tokens, ["a" * 255 + "b"])
        return time.process_time() - start

    assert seconds(40_000) < 30 * seconds(4_000)
