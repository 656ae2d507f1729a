"""What each value of a schema's `format` keyword asks of a string.

A format allows only strings that pydantic reads as the type for which it writes that format.
llguidance's own formats allow more, such as 29 February in any year, and it has only a few.
"""

import re
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from pydantic import AnyUrl, IPvAnyNetwork, TypeAdapter, ValidationError

from triptych.errors import InvalidRequest


def _any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _uuid(version: str, variant: str) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


def _base64(last_two: str) -> str:
    """Before padding, the last character's unused bits must be zero."""
    digit = f"[A-Za-z0-9{last_two}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _ipv6() -> str:
    """Eight groups, or at most seven around a `::`."""
    group = f"{HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}"]
    for before in range(8):
        head = ":".join([group] * before)
        tail = f"(?:{group}(?::{group}){{0,{6 - before}}})?" if before < 7 else ""
        forms.append(f"{head}::{tail}")
    return _any_of(*forms)


HEX = "[0-9a-fA-F]"

YEAR = _any_of("[1-9][0-9]{3}", "0[1-9][0-9]{2}", "00[1-9][0-9]", "000[1-9]")
MULTIPLE_OF_4 = _any_of("0[48]", "[2468][048]", "[13579][26]")
LEAP_YEAR = _any_of(f"[0-9]{{2}}{MULTIPLE_OF_4}", f"{MULTIPLE_OF_4}00")
MONTH_AND_DAY = _any_of(
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])",
    "(?:0[13-9]|1[0-2])-(?:29|30)",
    "(?:0[13578]|1[02])-31",
)
DATE = _any_of(f"{YEAR}-{MONTH_AND_DAY}", f"{LEAP_YEAR}-02-29")
HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{HOUR_AND_MINUTE})"
# As in RFC 3339, but each unit has few enough digits for a `timedelta`.
YEARS, MONTHS, WEEKS, DAYS = (f"(?:[0-9]{{1,6}}{unit})" for unit in "YMWD")
HOURS, MINUTES, SECONDS = "(?:[0-9]{1,5}H)", "(?:[0-9]{1,7}M)", "(?:[0-9]{1,9}S)"
LONG_PART = _any_of(f"{YEARS}(?:{MONTHS}{DAYS}?)?", f"{MONTHS}{DAYS}?", DAYS)
SHORT_PART = _any_of(f"{HOURS}(?:{MINUTES}{SECONDS}?)?", f"{MINUTES}{SECONDS}?", SECONDS)
DURATION = "P" + _any_of(f"{LONG_PART}(?:T{SHORT_PART})?", f"T{SHORT_PART}", WEEKS)

OCTET = _any_of("25[0-5]", "2[0-4][0-9]", "1[0-9]{2}", "[1-9]?[0-9]")
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"
IPV6 = _ipv6()
IPV4_WITH_PREFIX = f"{IPV4}/(?:3[0-2]|[12]?[0-9])"
IPV6_WITH_PREFIX = f"{IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
IP_WITH_PREFIX = _any_of(IPV4_WITH_PREFIX, IPV6_WITH_PREFIX)

LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
EMAIL = rf"{ATOM}(?:\.{ATOM})*@(?:{LABEL}\.)+[A-Za-z]{{2,24}}"
EMAIL_LENGTH = 254

# A host that ended in a number would be read as an IPv4 address.
HOST = _any_of(r"(?:[A-Za-z0-9_-]+\.)*[A-Za-z][A-Za-z0-9_-]*", IPV4, rf"\[{IPV6}\]")
PORT = _any_of(
    "[0-9]{1,4}", "[1-5][0-9]{4}", "6[0-4][0-9]{3}", "65[0-4][0-9]{2}", "655[0-2][0-9]", "6553[0-5]"
)
PLAIN = _any_of("[A-Za-z0-9._~!$&'()*+,;=-]", f"%{HEX}{{2}}")
IN_PATH = _any_of(PLAIN, "[:@/?]")
AUTHORITY = f"(?:{PLAIN}+(?::{PLAIN}*)?@)?{HOST}(?::{PORT})?"
AFTER_AUTHORITY = f"(?:[/?]{IN_PATH}*)?"
FRAGMENT = f"(?:#{IN_PATH}*)?"
HTTP_URL = f"https?://{AUTHORITY}{AFTER_AUTHORITY}{FRAGMENT}"
HTTP_URL_LENGTH = 2083
AFTER_SCHEME = _any_of(
    f"//{AUTHORITY}{AFTER_AUTHORITY}", f"(?:///|/)?(?:{PLAIN}|[:@]){IN_PATH}*", "///"
)
URI = f"[A-Za-z][A-Za-z0-9+.-]*:{AFTER_SCHEME}{FRAGMENT}"

# What the whole of a string in each format must match. With `None`, any string does.
PATTERNS: dict[str, str | None] = {
    **dict.fromkeys(["binary", "directory-path", "file-path", "password", "path", "regex"]),
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "uuid": _uuid(HEX, HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": DURATION,
    "email": EMAIL,
    "hostname": rf"{LABEL}(?:\.{LABEL})*",
    "uri": URI,
    "ipv4": IPV4,
    "ipv6": IPV6,
    "ipvanyaddress": _any_of(IPV4, IPV6),
    **dict.fromkeys(["ipv4interface", "ipv4network"], IPV4_WITH_PREFIX),
    **dict.fromkeys(["ipv6interface", "ipv6network"], IPV6_WITH_PREFIX),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], IP_WITH_PREFIX),
}
# The formats that ask for more than a pattern can say, such as a network's host bits being zero.
PARSERS: dict[str, TypeAdapter[Any]] = {
    "ipv4network": TypeAdapter(IPv4Network),
    "ipv6network": TypeAdapter(IPv6Network),
    "ipvanynetwork": TypeAdapter(IPvAnyNetwork),
    "regex": TypeAdapter(re.Pattern),
    "uri": TypeAdapter(AnyUrl),
}


def pattern_of(name: str) -> str | None:
    """The format as the value of a `pattern` keyword, unless any string matches."""
    pattern = PATTERNS.get(name)
    return pattern and f"^{pattern}$"


def sampling_pattern(schema: dict[str, Any]) -> str | None:
    """The pattern that keeps a string to the schema's `format` while it is sampled."""
    name = schema["format"]
    if name not in PATTERNS:
        raise InvalidRequest(f"the JSON schema's string format `{name[:50]}` is not supported")
    if name == "uri" and schema.get("maxLength") == HTTP_URL_LENGTH and "pattern" not in schema:
        return f"^{HTTP_URL}$"  # this length is all that marks pydantic's `HttpUrl`
    if name == "binary" and "maxLength" in schema:
        return r"^[\x00-\x7f]*$"  # pydantic counts this length in bytes
    return pattern_of(name)


def longest(name: str) -> int | None:
    """The most characters in a string of this format, where its pattern does not say."""
    return EMAIL_LENGTH if name == "email" else None


def can_be_parsed(text: str, name: str) -> bool:
    """Whether a string that matches a format's pattern also has all else that the format asks."""
    try:
        if name in PARSERS:
            PARSERS[name].validate_python(text)
    except ValidationError:
        return False
    return True
