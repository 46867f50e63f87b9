import json

from runtime.api.http.transport import _encoded
from runtime.api.protocols.formatter import StreamEvent


def test_no_character_of_a_reply_can_end_a_line_of_the_stream():
    text = "".join(map(chr, range(0x3000))) + "\\u2028"
    line, blank = b"".join(_encoded([StreamEvent({"text": text})])).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank) == ({"text": text}, "")
