"""`run`: set up a job's input, output and cluster."""

import hashlib
import os
import time
from contextlib import ExitStack
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client

import workflow
from workflow.annotations.spills import record_dtype
from workflow.annotations.subset import Subset
from workflow.config import Config, ConfigSource, load_config
from workflow.formats.registry import FORMATS
from workflow.io.locations import Location, Locations, absolute
from workflow.io.scratch import Scratch
from workflow.io.urls import shown
from workflow.kernels.precompile import compiling
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster.client import connect
from workflow.tasks.cluster.devices import DeviceChoice
from workflow.tasks.driver import Driver
from workflow.tasks.given_records import Given, as_files
from workflow.tasks.input_workers import temporary_scratch
from workflow.tasks.inputs import Inputs
from workflow.tasks.progress import Progress
from workflow.tasks.summary import Summary


def run(
    annotations: Given,
    store: Location,
    images: Locations | None = None,
    config: ConfigSource = None,
    client: Client | str | None = None,
    *,
    format: str = "auto",
    split: str | None = None,
    subset: Subset | None = None,
    workers: int | None = None,
    device: DeviceChoice = "auto",
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: bool = True,
) -> Summary:
    """Render annotations' masks and targets into the Zarr store at `store`.

    annotations: a file, a folder, a glob, a URL or a zip's member; or a list of them to merge.
        Or a COCO dict, or an iterable of Detectron2's dataset dicts.
    images: the folder of the images, kept in the store for `Sample.image`; or one for each
        of `annotations`.
    format: "auto" recognises it by content. split: the one to read, where the input names some.
    subset: the ids or file names of the images to keep, or the path of a list of them.
    config: a preset's name, a TOML file's path, a mapping of settings, or a `Config`.
    client: a Dask client or a scheduler's address or file. By default a local cluster is
        started, which runs `workers` tasks at a time, or one for each core.
    device: "cuda" starts a worker for each GPU, or uses those of `client`'s workers. "auto" takes
        the faster device on dask-cuda workers, and the CPU elsewhere.
    overwrite: rebuild an existing store. It stays whole until the new input has proved valid.
    storage_options: for fsspec. They are for the first URL among `store`, `images` and the other
        input, and for the URLs like it; those under a protocol's name, as in {"s3": {...}}, are
        for every URL of that protocol. They are sent to the workers.
    progress: report on stderr while running.
    """
    started = time.monotonic()
    settings, location = load_config(config), absolute(store)
    writer, is_given = StoreWriter(location, storage_options), client is not None
    owner = writer.owner()
    is_settled = owner is not None and not overwrite and writer.is_finished()
    reporter = Progress(progress)
    with ExitStack() as held:
        given, images = held.enter_context(as_files(annotations, images))
        inputs = Inputs(
            given, images, subset, settings, storage_options, location, is_given, format, split
        )
        # In the output, it serves any cluster and a resumed job. But uploading it would be slow,
        # and a finished store is not going to be written.
        scratch = Scratch(location, storage_options, _scratch_name(inputs, settings))
        if not is_given and (writer.is_remote or is_settled):
            if is_settled:
                scratch.delete()  # An --overwrite that was killed may have left it.
            scratch = held.enter_context(temporary_scratch())
        in_children = min(CPU_COUNT, workers or 2) > 1 and not is_given and not is_settled
        target_dtype = None if settings.targets.rois == "none" else settings.targets.dtype
        held.enter_context(compiling(reporter.say, in_children, target_dtype))
        cluster = held.enter_context(connect(client, workers, device, inputs.size, inputs.files))
        driver = Driver(writer, owner, overwrite, inputs, settings)
        manifest = driver.run(cluster, is_given, scratch, reporter)
    seconds = time.monotonic() - started
    name = shown(os.fspath(store))
    return Summary.of(name, manifest, driver.devices, seconds, driver.is_needed, driver.notes)


def _scratch_name(inputs: Inputs, config: Config) -> str:
    """The same for a command that is run again, in the same release."""
    formats = [each.title for each in FORMATS]
    command = workflow.__version__, formats, record_dtype(), inputs.names, config.flat()
    return hashlib.sha256(ascii(command).encode()).hexdigest()[:16]
