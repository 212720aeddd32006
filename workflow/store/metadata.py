"""The zarr.json documents of a finished store.

They are what zarr-python would write, as a test shows. Importing it takes up to a second.
"""

from typing import Any

import msgspec
import numpy as np

from workflow.store.codec import ZSTD_LEVEL
from workflow.store.layout import ArraySpec
from workflow.store.manifest import COMMIT_KEY, MANIFEST_ATTRIBUTE, OWN_FOLDER, Manifest

_CRC32C = {"name": "crc32c"}


def metadata_documents(manifest: Manifest) -> dict[str, bytes]:
    """Each document by its key."""
    documents = {COMMIT_KEY: _group({MANIFEST_ATTRIBUTE: manifest})}
    for path, spec in manifest.layout.arrays.items():
        documents[f"{path.partition('/')[0]}/{COMMIT_KEY}"] = _group({})
        shard = [a * b for a, b in zip(spec.chunk, spec.chunks_per_shard, strict=True)]
        sharding = _named(
            "sharding_indexed",
            chunk_shape=spec.chunk,
            codecs=[*_compressed(spec.dtype, ZSTD_LEVEL), _CRC32C],
            index_codecs=[_named("bytes", endian="little"), _CRC32C],
            index_location="end",
        )
        documents[f"{path}/{COMMIT_KEY}"] = _array(spec, shard, ".", [sharding])
    # Zarr warns of files that it meets in a group, but does not look inside an array's folder.
    nothing = ArraySpec("uint8", ("none",), (0,), (1,), (1,))
    documents[f"{OWN_FOLDER}/{COMMIT_KEY}"] = _array(nothing, [1], "/", _compressed("uint8", 0))
    return {key: msgspec.json.format(msgspec.json.encode(node)) for key, node in documents.items()}


def _named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration} if configuration else {"name": name}


def _compressed(dtype: str, level: int) -> list[dict[str, Any]]:
    order = {"endian": "little"} if np.dtype(dtype).itemsize > 1 else {}
    return [_named("bytes", **order), _named("zstd", level=level, checksum=False)]


def _group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"attributes": attributes, "zarr_format": 3, "node_type": "group"}


def _array(spec: ArraySpec, shard: list[int], separator: str, codecs: list) -> dict[str, Any]:
    return {
        "shape": spec.shape,
        "data_type": spec.dtype,
        "chunk_grid": _named("regular", chunk_shape=shard),
        "chunk_key_encoding": _named("default", separator=separator),
        "fill_value": np.array(spec.fill, spec.dtype).item(),
        "codecs": codecs,
        "attributes": {},
        "dimension_names": spec.dimensions,
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }
