"""The values of `format` that constrain a string. Any other is an annotation, as the specification has it."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"

BUILT_IN = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uri"})
"""llguidance has a grammar for these."""

PATTERNS = {
    # llguidance's own allow February 29 in any year and a leap second in any minute, which date parsers refuse.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{  # Pydantic's
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
}

VALIDATED = {
    "uri-reference": rf"^(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%{_HEX}{{2}})*$",
    "iri": r"^[A-Za-z][A-Za-z0-9+.-]*:\S*$",
    "iri-reference": r"^\S*$",
    "uri-template": r"^\S*$",
    "idn-email": r"^[^\s@]+@[^\s@]+$",
    "idn-hostname": r"^\S+$",
    "regex": None,
}
"""The validator decides on these. The pattern keeps the model close."""
