"""Keeps text that others wrote from sending escape sequences to the terminal."""

_DIRECTION_OVERRIDES = (0x202D, 0x202E)  # which can make an address read as another
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0), *_DIRECTION_OVERRIDES} - {ord("\n"), ord("\t")})


def without_controls(text: str) -> str:
    return text.translate(_CONTROLS)
