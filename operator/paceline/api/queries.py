"""The placeholders in a policy's PromQL."""

import re
from collections.abc import Mapping

from paceline.api.spelling import nearest

PLACEHOLDERS = "namespace", "job", "nodes", "culprits"
_VARIABLE = r"\$(?:\{(?P<braced>\w+)\}|(?P<bare>\w+))"
_TOKEN = re.compile(rf"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`|{_VARIABLE}""")


def unknown_placeholder(query: str) -> str | None:
    """What is wrong with the first. Left as it is, it would match nothing, and so hold nothing."""
    for variable in re.finditer(_VARIABLE, re.sub(r"(?m)^\s*#.*", "", query)):
        name = variable["braced"] or variable["bare"]
        is_a_group = name[0].isdecimal() or f"<{name}>" in query  # as label_replace takes them
        if name not in PLACEHOLDERS and not is_a_group:
            return (
                f"${name} is no placeholder.{nearest(f'${name}', [f'${p}' for p in PLACEHOLDERS])}"
            )
    return None


def expand(query: str, values: Mapping[str, str]) -> str:
    """Put in the values as text, whatever they hold, inside quotes or outside."""

    def filled(text: str, escape: bool) -> str:
        def value(variable: re.Match[str]) -> str:
            if (found := values.get(variable["braced"] or variable["bare"])) is None:
                return variable[0]  # as `$1` in label_replace
            return "".join(map(_escaped, found)) if escape else found

        return re.sub(_VARIABLE, value, text)

    def token(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] in "\"'":
            return filled(text, escape=True)
        if text[0] == "`":
            return f'"{"".join(map(_escaped, filled(text[1:-1], escape=False)))}"'
        known = (match["braced"] or match["bare"]) in values
        return f'"{filled(text, escape=True)}"' if known else text

    return _TOKEN.sub(token, query)


def _escaped(character: str) -> str:
    return f"\\x{ord(character):02x}" if character in "\"'\\\n\r" else character
