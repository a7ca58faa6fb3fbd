"""Names, paths and values come from users, and a terminal acts on some characters."""

from __future__ import annotations

import re

# Control codes other than tab and newline, what reorders or breaks a line, and the surrogates
# that stand for a path's undecodable bytes.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each such character spelled as Python does, such as `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)
