"""Drive one job from its annotation files to a finished store."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from distributed import Client

from workflow.annotations.findings import refuse_if_mostly_odd
from workflow.annotations.subset import Subset
from workflow.config import ConfigSource, load_config
from workflow.errors import InputError, StoreError
from workflow.kernels.compiler import on_first_compile
from workflow.store.files import Location, Locations, absolute, is_url
from workflow.store.layout import Layout
from workflow.store.manifest import Job, Manifest
from workflow.store.reader import read_manifest
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster import Cluster, connect
from workflow.tasks.devices import DeviceChoice
from workflow.tasks.finalise import finalise
from workflow.tasks.inputs import Inputs
from workflow.tasks.partition import Assignment, write_partition
from workflow.tasks.plan import Plan
from workflow.tasks.preflight import check_output
from workflow.tasks.progress import Progress
from workflow.tasks.summary import Summary
from workflow.tasks.survey import survey

_COMPILING = "Compiling the kernels. This happens once: they are cached for later runs."


def run(
    annotations: Locations,
    store: Location,
    images: Locations | None = None,
    config: ConfigSource = None,
    client: Client | str | None = None,
    *,
    subset: Subset | None = None,
    workers: int | None = None,
    device: DeviceChoice = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> Summary:
    """Render annotations' masks and targets into the Zarr store at `store`.

    annotations: a file, a folder, a glob, a URL or a zip's member; or a list of them to merge.
    images: the folder of the photographs, kept in the store for `Sample.image`; or one for each
        of `annotations`.
    subset: the ids or file names of the images to keep, or the path of a list of them.
    config: a preset's name, a TOML file's path, a mapping of settings, or a `Config`.
    client: a Dask client or a scheduler's address or file. By default a local cluster is
        started, which runs `workers` tasks at a time, or one for each core.
    device: "cuda" starts a worker for each GPU, or uses those of `client`'s workers. "auto" takes
        the GPU on dask-cuda workers, and the CPU elsewhere.
    overwrite: rebuild an existing store. It stays whole until the new input has proved valid.
    progress: report on stderr while running.
    """
    started = time.monotonic()
    settings = load_config(config)
    writer = _writer_for(store)
    owner = writer.owner()
    inputs = Inputs(annotations, images, subset, settings)
    reporter = Progress(progress)
    with (
        on_first_compile(lambda: reporter.say(_COMPILING)),
        connect(client, workers, device, inputs.size) as get_cluster,
    ):
        plan = Plan.make(inputs.read(get_cluster), settings)
        job = plan.job()
        if owner is not None and not overwrite:
            _refuse_other_job(writer, owner, job)
        is_needed = overwrite or not writer.is_finished()
        devices: Counter[str] = Counter()
        if is_needed:
            cluster, replacing = get_cluster(), owner is not None and overwrite
            if client is not None:
                check_output(cluster.client, cluster.workers, writer)
            if replacing or settings.images.skip_empty:
                plan = _survey(cluster, plan, reporter)
            if replacing:
                writer.clear()
                writer.release()
            manifest, devices = _build(cluster, writer, job, plan, reporter)
        else:
            manifest = read_manifest(str(writer.root))
    return Summary.of(os.fspath(store), manifest, devices, time.monotonic() - started, is_needed)


def _writer_for(store: Location) -> StoreWriter:
    if is_url(store):
        raise StoreError(
            "The output is a URL, but stores are written to a file system only. "
            "Give a path, and copy the finished store afterwards."
        )
    return StoreWriter(Path(absolute(store)))


def _refuse_other_job(writer: StoreWriter, owner: Job, job: Job) -> None:
    if differences := owner.differences(job):
        state = "a finished" if writer.is_finished() else "an unfinished"
        raise StoreError(
            f"{writer.root}: this is {state} store, made with {'; '.join(differences)}. "
            "Pass --overwrite (overwrite=True) to replace it, or choose another output path."
        )


def _survey(cluster: Cluster, plan: Plan, progress: Progress) -> Plan:
    """Check all the geometry before anything is written, and learn which images are empty."""
    found = survey(cluster, plan, progress)
    refuse_if_mostly_odd(plan.data.title, plan.config.objects, found.tally)
    if plan.config.images.skip_empty:
        return plan.without_empty_images(found.objects, found.of_empty_images)
    return plan


def _build(
    cluster: Cluster, writer: StoreWriter, job: Job, plan: Plan, progress: Progress
) -> tuple[Manifest, Counter[str]]:
    layout = plan.layout()
    existed = writer.root.exists()
    writer.claim(job, layout.arrays)
    try:
        devices = _write_partitions(cluster, writer, job, plan, layout, progress)
        return finalise(writer, job, plan, layout), devices
    except InputError:
        # This job can never finish, and what it wrote would be in the corrected one's way.
        writer.clear()
        writer.release()
        if not existed:
            with suppress(OSError):
                writer.root.rmdir()
        raise


def _write_partitions(
    cluster: Cluster, writer: StoreWriter, job: Job, plan: Plan, layout: Layout, progress: Progress
) -> Counter[str]:
    """Returns how many images each kind of device rendered."""
    assignment = Assignment(
        plan.data.title, job.id, plan.config, layout, plan.background_label, writer, cluster.device
    )
    devices: Counter[str] = Counter()
    pending = [index for index in range(layout.partitions) if writer.record(index) is None]
    arguments = (
        (index, (assignment, index, batch, [] if index else plan.problems))
        for index, batch in plan.batches(cluster, layout, pending)
    )
    done = layout.images - sum(map(layout.images_in, pending))
    with progress.stage("Rendering", layout.images, done) as advance:
        for partition, device in cluster.run(write_partition, arguments):
            devices[device] += layout.images_in(partition)
            advance(layout.images_in(partition))
    return devices
