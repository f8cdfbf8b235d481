"""YAML, built from the parser's events.

PyYAML's own loaders would turn `007` into 7 and `no` into False, and keep only the last of two equal keys.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from gates.common.bounded_yaml import bounded_events
from gates.common.errors import InputError
from gates.prompts.documents import records_of
from gates.prompts.source import Records, Source, excerpt
from gates.prompts.values import Bare

NULLS = ("", "~", "null", "Null", "NULL")
PLAIN_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")))
ADVICE = "Put a prompt in quotes if it holds `: ` or ` #`, or starts with a sign."


def read_yaml(text: str, source: Source) -> Records:
    events = bounded_events(text, source.name)
    builder, values = _Builder(events, source), []
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent) and (value := builder.build(event)) is not None:
                values.append((_line(event), value))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = source.line(mark.line + 1) if mark else source.name
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{where} is not valid YAML: {cause}. {ADVICE}") from None
    if len(values) == 1 and isinstance(values[0][1], Bare):
        raise InputError(
            f"{source.name} holds one run of text, and no list. Start each prompt with `- `, or set "
            "prompts.format=txt for a prompt a line."
        )
    return records_of(values, source)


def _line(event: Any) -> int:
    return event.start_mark.line + 1


class _Builder:
    def __init__(self, events: Iterator[Any], source: Source) -> None:
        self.events, self.source = events, source
        self.anchors: dict[str, Any] = {}

    def build(self, event: Any) -> Any:
        where = self.source.line(_line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(
                    f"{where} has the alias {excerpt(event.anchor)}, which nothing defines. {ADVICE}"
                )
            return self.anchors[event.anchor]
        if event.tag not in PLAIN_TAGS:
            raise InputError(f"{where} has the tag {excerpt(event.tag)}. {ADVICE}")

        if isinstance(event, yaml.ScalarEvent):
            bare = not event.style and event.tag is None
            value = (None if event.value in NULLS else Bare(event.value)) if bare else event.value
        else:
            value = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                value.append(self.build(child))
            if isinstance(event, yaml.MappingStartEvent):
                value = _mapping(value[::2], value[1::2], where)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value


def _mapping(keys: list[Any], values: list[Any], where: str) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(keys, values, strict=True):
        if not isinstance(key, str):
            raise InputError(f"{where} has a key that is not text. {ADVICE}")
        if key in mapping:
            raise InputError(f"{where} has the key {excerpt(key)} twice. Start each entry with `- `.")
        mapping[key] = value
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise InputError(f"{where} merges something that is no mapping. Remove its `<<`.")
        mapping = defaults | mapping
    return mapping
