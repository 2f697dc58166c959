"""The manifest: the file that names a checkpoint's data folder and vouches for each file in it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

VERSION = 1
MANIFEST = "deepcompile.json"
DATA_FOLDER = r"data-[0-9a-f]{16}"
_FIELDS = {"data": str, "world_size": int, "files": dict, "tied": dict, "omitted": list}


def fingerprint(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def read_json(file: Path, fields: dict[str, type]) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RuntimeError(f"{file} is damaged: {error}.") from None
    for name, kind in fields.items():
        if not isinstance(content, dict) or not isinstance(content.get(name), kind):
            raise RuntimeError(f"{file} is damaged: it has no valid {name!r}.")
    return content


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    if not file.is_file():
        found = "holds no finished deepcompile checkpoint" if path.exists() else "doesn't exist"
        raise RuntimeError(
            f"{path} {found}: {MANIFEST} is missing. Weights from elsewhere can be loaded as safetensors."
        )
    if (version := read_json(file, {"version": int})["version"]) > VERSION:
        raise RuntimeError(f"{file} has format version {version}. Upgrade deepcompile: it reads {VERSION}.")
    manifest = read_json(file, _FIELDS)
    if not re.fullmatch(DATA_FOLDER, manifest["data"]) or any("/" in name for name in manifest["files"]):
        raise RuntimeError(f"{file} is damaged: it points outside the checkpoint.")
    return manifest
