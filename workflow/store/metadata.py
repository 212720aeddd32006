"""The zarr.json documents of a finished store, as zarr-python writes them."""

from typing import Any

import msgspec

from workflow.store.codec import ZSTD_LEVEL
from workflow.store.manifest import MANIFEST_ATTRIBUTE, OWN_FOLDER, Manifest


def metadata_documents(manifest: Manifest) -> dict[str, bytes]:
    """Each document by its key."""
    # Here, so that `export` and `check` do not wait for Zarr, and for CuPy if that is installed.
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec
    from zarr.storage import MemoryStore

    documents: dict[str, Any] = {}
    attributes = {MANIFEST_ATTRIBUTE: msgspec.to_builtins(manifest)}
    root = zarr.create_group(MemoryStore(documents), zarr_format=3, attributes=attributes)
    for path, spec in manifest.layout.arrays.items():
        root.create_array(
            path,
            shape=spec.shape,
            dtype=spec.dtype,
            chunks=spec.chunk,
            shards=tuple(a * b for a, b in zip(spec.chunk, spec.chunks_per_shard, strict=True)),
            compressors=[ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()],
            fill_value=spec.fill,
            dimension_names=spec.dimensions,
            chunk_key_encoding={"name": "default", "separator": "."},
        )
    # Zarr warns of files that it meets in a group, but does not look inside an array's folder.
    root.create_array(OWN_FOLDER, shape=(0,), chunks=(1,), dtype="uint8", dimension_names=["none"])
    return {key: document.to_bytes() for key, document in documents.items()}
