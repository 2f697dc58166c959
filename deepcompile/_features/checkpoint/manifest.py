"""The manifest: the file that names a checkpoint's data folder and vouches for each file in it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from ..._zero.limits import brief
from .files import read_small_file

VERSION = 1
MANIFEST = "deepcompile.json"
DATA_FOLDER = r"data-[0-9a-f]{16}"
MAX_JSON_BYTES = 256 * 2**20  # a manifest takes about 150 bytes a rank
_FIELDS = {"data": str, "world_size": int, "files": dict, "tied": dict, "omitted": list}


def fingerprint(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def data_files(world: int) -> list[str]:
    """What a save on `world` ranks leaves in its data folder."""
    return [".metadata", *(name for rank in range(world) for name in rank_files(rank))]


def rank_files(rank: int) -> list[str]:
    return [f"rank{rank}.pt", f"__{rank}_0.distcp"]


def is_data_file(name: str, world: int) -> bool:
    """Whether `name` is among `data_files(world)`, without listing them."""
    rank = int(digits[0]) if (digits := re.search(r"\d+", name)) else 0
    return name == ".metadata" or (rank < world and name in rank_files(rank))


def checksum_of(manifest: dict[str, Any]) -> int:
    fields = {name: value for name, value in manifest.items() if name != "crc32"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def damaged(file: Path, reason: object) -> RuntimeError:
    return RuntimeError(f"{file} is damaged: {reason}. Restore it from a copy, or use another checkpoint.")


def read_json(file: Path, fields: dict[str, type]) -> dict[str, Any]:
    try:
        content = json.loads(read_small_file(file, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise damaged(file, error) from None
    for name, kind in fields.items():
        if not isinstance(content, dict) or not isinstance(content.get(name), kind):
            raise damaged(file, f"it has no valid {name!r}")
    return content


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    if not file.is_file():
        found = "holds no finished deepcompile checkpoint" if path.exists() else "doesn't exist"
        raise RuntimeError(
            f"{path} {found}: {MANIFEST} is missing. To load other weights, name their safetensors file."
        )
    if (version := read_json(file, {"version": int})["version"]) > VERSION:
        raise RuntimeError(f"{file} has format version {brief(version)}. Upgrade deepcompile: it reads {VERSION}.")
    manifest = read_json(file, _FIELDS)
    if "crc32" in manifest and manifest["crc32"] != checksum_of(manifest):  # the first release wrote none
        raise damaged(file, "it doesn't match its own checksum")
    if version < 1 or not re.fullmatch(DATA_FOLDER, manifest["data"]):
        raise damaged(file, "it has no valid 'version' or 'data'")
    world, files = manifest["world_size"], manifest["files"]
    if not 0 < world < len(files) or files.keys() != set(data_files(world)):
        raise damaged(file, f"its files are not those of {brief(world)} ranks")
    if not all(isinstance(key, str) for key in [*manifest["tied"].values(), *manifest["omitted"]]):
        raise damaged(file, "'tied' and 'omitted' must hold names")
    return manifest
