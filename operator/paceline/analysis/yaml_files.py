"""Reads YAML, or JSON, within limits that aliases and nesting cannot get round."""

from typing import Any

import yaml

from paceline.analysis.errors import AnalysisError

DEEPEST = 100
_BYTES_A_VALUE = 2


class LimitedLoader(yaml.SafeLoader):
    most_bytes = 0
    """With all aliases written out."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = self._deepest = self._bytes = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """Each one's bytes and height."""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias, began, deepest = self.check_event(yaml.AliasEvent), self._bytes, self._deepest
        self._depth = self._deepest = self._depth + 1
        self._check_limits()
        node = super().compose_node(parent, index)
        if is_alias:
            size, height = self._extents.get(node, (0, DEEPEST))  # it is missing if it holds itself
            self._bytes, self._deepest = began + size, self._depth + height
        else:
            self._bytes += _BYTES_A_VALUE + len(node.value) * isinstance(node, yaml.ScalarNode)
            self._extents[node] = self._bytes - began, self._deepest - self._depth
            _check_keys(node)
        self._check_limits()
        self._depth, self._deepest = self._depth - 1, max(deepest, self._deepest)
        return node

    def scan_to_next_token(self) -> None:
        """JSON is YAML, but for the tabs that it allows."""
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def _check_limits(self) -> None:
        if self._deepest > DEEPEST:
            raise AnalysisError(f"it is nested more than {DEEPEST} levels deep")
        if self._bytes > self.most_bytes:
            raise AnalysisError(
                f"with its aliases written out it is over {in_units(self.most_bytes)}"
            )


def load_documents(data: bytes, loader: type[LimitedLoader], what: str) -> list[Any]:
    if len(data) > loader.most_bytes:
        raise AnalysisError(f"over {in_units(loader.most_bytes)}, which is too long for {what}")
    try:
        return list(yaml.load_all(data, loader))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ". Replace its no-break spaces" * ("\xa0".encode() in data)
        raise AnalysisError(f"not YAML or JSON{line}: {error.problem}{advice}") from None
    except yaml.reader.ReaderError as error:
        raise AnalysisError(f"not UTF-8 text, at byte {error.position}: {error.reason}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise AnalysisError(f"not YAML or JSON: {str(error).splitlines()[0]}") from None


def in_units(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 2**20 else f"{size >> 10} KiB"


def _check_keys(node: yaml.Node) -> None:
    """As they were written, before any `<<` is merged in."""
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise AnalysisError(f"the key on line {line} is a list or a mapping, and not a name")
        if key.value in seen:
            raise AnalysisError(f"{key.value:.80}: given twice. Remove the one on line {line}")
        seen.add(key.value)
