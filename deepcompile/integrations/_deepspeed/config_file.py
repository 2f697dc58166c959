"""Reads a config file as people save it: any Unicode encoding, comments, trailing commas."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from hjson import HjsonDecodeError, HjsonDecoder, decoder

MAX_BYTES = 256 * 1024


class _Decoder(HjsonDecoder):
    """hjson, which DeepSpeed uses too, with errors where it would silently drop a setting."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=list)
        self.parse_object, self.parse_tfnns = self._object, self._unquoted
        self.scan_once, self.scan_object_once = decoder.make_scanner(self)

    @staticmethod
    def _object(state: tuple[str, int], encoding: str, strict: bool, scan: Callable, *rest: Any) -> tuple:
        starts = []

        def scan_value(text: str, start: int) -> Any:
            starts.append(start)
            return scan(text, start)

        pairs, end = decoder.JSONObject(state, encoding, strict, scan_value, *rest)
        result = {}
        for (key, value), start in zip(pairs, starts, strict=True):
            if key in result:
                raise HjsonDecodeError(f"the key {key[:100]!r} appears twice; keep one", state[0], start)
            result[key] = value
        return result, end

    @staticmethod
    def _unquoted(context: Any, text: str, start: int) -> tuple:
        try:
            value, end = decoder.scantfnns(context, text, start)
        except HjsonDecodeError:
            raise HjsonDecodeError("a value is missing", text, start) from None
        except (OverflowError, ValueError):
            raise HjsonDecodeError("this number is too large", text, start) from None
        # An unquoted string runs to the end of its line, and would swallow the keys that follow it.
        if isinstance(value, str) and not re.fullmatch(r"[\w./+-]+", value):
            cause = f"expected a number, true, false, null or a quoted string, but found {value[:40]!r}"
            raise HjsonDecodeError(cause, text, start)
        return value, end


def read_config_file(path: str | os.PathLike) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is not a DeepSpeed config.")
    # Bytes of a legacy encoding can only matter in a key or a value, and those are checked later.
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))
    try:
        config = _Decoder().decode(text)
    except HjsonDecodeError as error:
        cause = error.msg.replace(" %r at", "").removesuffix(" starting at")
        if error.pos >= len(text):
            cause = "the file ends too early; check for a missing } or ]"
        raise ValueError(f"{path}, line {error.lineno}, column {error.colno}: {cause}.") from None
    except IndexError:
        line = text.count("\n", 0, max(text.rfind("/*"), text.rfind("'''"))) + 1
        raise ValueError(f"{path}, line {line}: a comment or a string is never closed.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a DeepSpeed config.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold one JSON object, {{...}}.")
    return config
