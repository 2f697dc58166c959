"""Reads a checkpoint folder or safetensors weights, block by block, without running code from them."""

import contextlib
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open

from ..._zero.limits import brief
from .dcp.ranges import FlatRange
from .dcp.tensor import RangeTensor
from .manifest import MANIFEST, damaged, fingerprint, rank_files, read_json, read_manifest
from .plan import covers


class _Properties:
    """Stands in for TensorProperties, which older versions of torch can't unpickle from newer ones."""

    def __setstate__(self, state: tuple) -> None:
        self.dtype = state[0]


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles the index, and allows only the classes that it is made of. torch's own reader would allow any."""

    _ALLOWED = re.compile(
        r"torch:Size|torch\.serialization:_get_layout|torch\.distributed\.checkpoint\.(filesystem:_StorageInfo"
        r"|metadata:(Metadata|MetadataIndex|(Tensor|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING))"
    )

    def find_class(self, module: str, name: str) -> Any:
        if name == "TensorProperties":
            return _Properties
        if (module, name) == ("builtins", "getattr"):  # early Python 3.11 pickles an enum so; none is needed
            return lambda *_: None
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and not self._ALLOWED.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _check_file(file: Path, expected: Any) -> None:
    """Compares a file with the manifest's entry. One of another size is not even read."""
    found = {"bytes": file.stat().st_size}
    if isinstance(expected, dict) and found["bytes"] == expected.get("bytes"):
        found = fingerprint(file)
    if found != expected:
        raise damaged(file, f"it has {found}, but {MANIFEST} lists {brief(expected)}")


class Checkpoint:
    """A folder that `save` wrote. The ranks share the work of checking its files."""

    def __init__(self, path: Path, rank: int = 0, world: int = 1) -> None:
        self.manifest = read_manifest(path)
        self._data = path / self.manifest["data"]
        with self._reading():
            for number, (name, expected) in enumerate(self.manifest["files"].items()):
                if name == ".metadata" or number % world == rank:
                    _check_file(self._data / name, expected)
            with (self._data / ".metadata").open("rb") as stream:
                try:
                    self._metadata = _MetadataUnpickler(stream).load()
                except pickle.UnpicklingError as error:
                    raise RuntimeError(f"{stream.name} is not the index of a checkpoint: {error}.") from None
        self._tensors = self._metadata.state_dict_metadata
        for key, stored in list(self._tensors.items())[rank::world]:
            if not covers(stored.size, ((chunk.offsets, chunk.sizes) for chunk in stored.chunks)):
                raise RuntimeError(
                    f"{self._data} is incomplete: its blocks don't cover {key}. Not all the ranks that held shards "
                    "took part in that save. Use another checkpoint."
                )
        self.shapes = {k.removeprefix("model."): v.size for k, v in self._tensors.items() if k.startswith("model.")}
        self._check_manifest(path / MANIFEST)
        self.shapes |= {alias: self.shapes[key] for alias, key in self.manifest["tied"].items()}

    def _check_manifest(self, file: Path) -> None:
        """Checks the manifest against the index, since it may have no checksum."""
        tied, omitted = self.manifest["tied"], set(self.manifest["omitted"])
        if absent := set(tied.values()) - self.shapes.keys():
            raise damaged(file, f"'tied' refers to {min(absent)}, which the data lacks")
        if twice := (self.shapes.keys() & (tied.keys() | omitted)) | (tied.keys() & omitted):
            raise damaged(file, f"{min(twice)} must be only one of stored, tied and omitted")
        needed = {place.relative_path for place in self._metadata.storage_data.values()}
        if unlisted := needed - self.manifest["files"].keys():
            raise damaged(file, f"it doesn't list {min(unlisted)}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise RuntimeError(
                f"{MANIFEST} lists {error.filename}, which is missing. If a save has just replaced this checkpoint, "
                "try again; otherwise restore it from a copy."
            ) from None

    def local(self, rank: int) -> dict[str, Any]:
        file = self._data / f"rank{rank}.pt"
        try:
            with self._reading():
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise RuntimeError(f"{file} holds an object that is not safe to load. {error}") from None

    def read(self, key: str, shard: FlatRange | None = None) -> torch.Tensor:
        """The flat values that `shard` covers, or the whole tensor, in the dtype that was saved."""
        if (stored := self._tensors.get(key)) is None:
            raise RuntimeError(f"{self._data} is incomplete: it lacks {key}. Use another checkpoint.")
        values = torch.empty(shard.values.shape if shard else stored.size, dtype=stored.properties.dtype, device="cpu")
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        target = RangeTensor.of(shard.holding(values) if shard else FlatRange.whole(values))
        planner.set_up_planner({key: target}, self._metadata)
        files = dcp.FileSystemReader(self._data)
        files.set_up_storage_reader(self._metadata, False)
        with self._reading():
            files.read_data(planner.create_local_plan(), planner).wait()
        return values

    def weight_dtype(self, key: str) -> torch.dtype | None:
        stored = self._tensors.get("model." + self.manifest["tied"].get(key, key))
        return stored and stored.properties.dtype

    def weight(self, key: str, shard: FlatRange | None = None) -> torch.Tensor:
        return self.read("model." + self.manifest["tied"].get(key, key), shard)


class Safetensors:
    """One file, or a folder as Hugging Face writes it."""

    def __init__(self, path: Path) -> None:
        index = path / "model.safetensors.index.json"
        if path.is_file():
            files = [path]
        elif (path / "model.safetensors").exists():
            files = [path / "model.safetensors"]
        elif index.exists():
            names = read_json(index, {"weight_map": dict})["weight_map"].values()
            if not all(isinstance(name, str) and len(name) <= 255 for name in names):
                raise damaged(index, "'weight_map' must hold file names of at most 255 characters")
            files = sorted({path / Path(name).name for name in names})
        else:
            files = sorted(path.glob("*.safetensors"))
        self.shapes: dict[str, torch.Size] = {}
        self._files: dict[str, Path] = {}
        self._stored_as: dict[str, str] = {}  # by a key that rename() has given
        self._opened: dict[Path, Any] = {}  # kept, since opening parses the header of every tensor
        for file in files:
            try:
                tensors = self._opened[file] = safe_open(file, "pt")
                shapes = {key: torch.Size(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise RuntimeError(
                    f"{file} is cut short, or not a safetensors file: {error}. If torch.save() wrote it, read it with "
                    "torch.load(), and call load_state_dict() on the model and its optimizer before prepare()."
                ) from None
            for key in shapes.keys() & self.shapes.keys():
                raise RuntimeError(f"{key} is in both {self._files[key]} and {file}. Move one of them away.")
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def rename(self, stored_as: dict[str, str]) -> None:
        """Offers tensors under other keys, which may be several for one."""
        self._stored_as = {key: stored for key, stored in stored_as.items() if stored in self.shapes}
        renamed = {key: self.shapes[stored] for key, stored in self._stored_as.items()}
        for stored in set(self._stored_as.values()):
            del self.shapes[stored]
        self.shapes |= renamed

    def weight(self, key: str, shard: FlatRange | None = None) -> torch.Tensor:
        key = self._stored_as.get(key, key)
        whole = self._opened[self._files[key]].get_tensor(key)  # mapped, so only the pages that are copied get read
        if shard is None:
            return whole
        values = whole.new_empty(shard.values.shape)
        for offsets, block in shard.holding(values).blocks():
            block.copy_(whole[tuple(slice(at, at + n) for at, n in zip(offsets, block.shape, strict=True))])
        return values


def open_source(path: Path, rank: int, world: int) -> Checkpoint | Safetensors:
    _, first_shards = rank_files(0)
    is_checkpoint = (path / MANIFEST).exists() or any(path.glob(f"data-*/{first_shards}"))  # or what is left of one
    if not is_checkpoint and (path.is_file() or any(path.glob("*.safetensors"))):
        return Safetensors(path)
    if not is_checkpoint and (path / "config.json").exists():
        raise RuntimeError("it has a config.json, but no weights as safetensors. Put those beside it.")
    return Checkpoint(path, rank, world)
