"""Reads a config file as people save it: any Unicode encoding, comments, trailing commas."""

import json
import os
import re
from typing import Any

import hjson

MAX_BYTES = 256 * 1024


def read_config_file(path: str | os.PathLike) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is not a DeepSpeed config.")
    # Bytes of a legacy encoding can only matter in a key or a value, and those are checked later.
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), errors="replace"))
    try:
        config = _parse("".join(f"{line.rstrip()}\n" for line in lines))
    except IndexError:  # hjson reads past the end
        raise ValueError(f"{path}, line {len(lines)}: a comment or a string is never closed.") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not a DeepSpeed config: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold one JSON object, {{...}}.")
    return config


def _parse(text: str) -> Any:
    """Parses with hjson, as DeepSpeed does, but raises where that would silently drop a setting."""
    position = 0  # the end of the latest key

    def checked(node: Any) -> Any:
        nonlocal position
        # A string without quotes runs to the end of its line, and would swallow the keys that follow it.
        if isinstance(node, str) and re.search(r"[^\w./+-]", node) and f"{node}\n" in text and f'"{node}"' not in text:
            raise hjson.HjsonDecodeError(f"Expecting a number, true, false or quotes at {node[:40]!r}", text, position)
        if not isinstance(node, tuple):
            return list(map(checked, node)) if isinstance(node, list) else node
        members: dict[str, Any] = {}
        for key, value in node:
            position = max(position, text.find(key, position) + len(key))
            if key in members:
                raise hjson.HjsonDecodeError(f"The key {key[:100]!r} appears twice; keep one", text, position)
            members[key] = checked(value)
        return members

    return checked(hjson.loads(text, object_pairs_hook=tuple))
