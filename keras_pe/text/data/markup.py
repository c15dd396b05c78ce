"""Tell sentences from lines of JSON, XML and SGML."""

import re

_OPENING = frozenset('<{[]}"')
_MARKUP = re.compile(
    r"""
      \[?\s*\{\s*["'][^"']*["']\s*:.*                   # An object: {"text": ...
    | \[\s*(?:"[^"]*"|'[^']*')\s*,.*\],?               # An array: ["a", "b"]
    | [\[\]{}][\[\]{},\s]*                              # Only brackets, as in indented JSON
    | "[^"]*"\s*:\s*(?:".*"|[\[{]|[-\d.]+|null),?       # One member: "text": "a",
    | <(?!(?:[abiu]|em|strong|font|span)\b)             # A tag, unless it only formats words,
      [?!/]?[A-Za-z-][^<>]*>
      (?:.*</[^<>]+> | (?:\s*<[^<>]+>)*)                # then a closing tag, or nothing but tags
    | <seg\b[^<>]*>.*                                   # SGML may leave a segment open
    """,
    re.VERBOSE,
)


def is_markup(line: str) -> bool:
    """Whether a stripped line is a record or an element as a whole, rather than a sentence."""
    return line[:1] in _OPENING and _MARKUP.fullmatch(line) is not None
