"""Drive one job from its annotation file to a finished store."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from distributed import Client

from workflow.annotations.findings import refuse_if_mostly_odd
from workflow.annotations.source import Source
from workflow.config import ConfigSource, load_config
from workflow.errors import InputError, StoreError
from workflow.kernels.compiler import on_first_compile
from workflow.store.files import Location, absolute, is_url
from workflow.store.layout import Layout
from workflow.store.manifest import FORMAT_VERSION, Input, Job, Manifest
from workflow.store.reader import read_manifest
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster import Cluster, connect
from workflow.tasks.devices import DeviceChoice
from workflow.tasks.finalise import finalise
from workflow.tasks.partition import Assignment, survey_partition, write_partition
from workflow.tasks.plan import Plan
from workflow.tasks.progress import Progress
from workflow.tasks.summary import Summary

_COMPILING = "Compiling the kernels. This happens once: they are cached for later runs."


def run(
    annotations: Location,
    store: Location,
    images: Location | None = None,
    config: ConfigSource = None,
    client: Client | str | None = None,
    *,
    workers: int | None = None,
    device: DeviceChoice = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> Summary:
    """Render a COCO instances file's masks and targets into the Zarr store at `store`.

    images: the folder of the photographs, kept in the store for `Sample.image`.
    config: a preset's name, a TOML file's path, a mapping of settings, or a `Config`.
    client: a Dask client or a scheduler's address. By default a local cluster is started, which
        runs `workers` tasks at a time, or one for each core.
    device: "cuda" starts a worker for each GPU, or uses those of `client`'s workers. "auto" takes
        the GPU on dask-cuda workers, and the CPU elsewhere.
    overwrite: rebuild an existing store. It stays whole until the new input has proved valid.
    progress: report on stderr while running.
    """
    started = time.monotonic()
    settings = load_config(config)
    writer = _writer_for(store)
    owner = writer.owner()
    folder = _images_folder(images)
    reporter = Progress(progress)
    input_size = _total_size(annotations, settings.targets.proposals)
    with (
        on_first_compile(lambda: reporter.say(_COMPILING)),
        connect(client, workers, device, input_size) as get_cluster,
    ):
        source = Source(os.fspath(annotations))
        plan = Plan.make(source, settings)
        job = _describe_job(source, plan, folder)
        if owner is not None and not overwrite:
            _refuse_other_job(writer, owner, job)
        is_needed = overwrite or not writer.is_finished()
        devices: Counter[str] = Counter()
        if is_needed:
            cluster, replacing = get_cluster(), owner is not None and overwrite
            if replacing or settings.images.skip_empty:
                plan = _survey(cluster, plan, reporter)
            if replacing:
                writer.clear()
                writer.release()
            manifest, devices = _build(cluster, writer, job, plan, reporter)
        else:
            manifest = read_manifest(str(writer.root))
    return Summary.of(os.fspath(store), manifest, devices, time.monotonic() - started, is_needed)


def _total_size(*paths: Location) -> int:
    expanded = map(os.path.expanduser, paths)
    return sum(os.path.getsize(path) for path in expanded if os.path.isfile(path))


def _describe_job(source: Source, plan: Plan, images: str | None) -> Job:
    inputs = [Input(Path(source.name).name, source.digest)]
    # A job is the same wherever its input files are, so they count by their content.
    settings = plan.config.flat()
    settings["targets.proposals"] = Path(plan.config.targets.proposals).name
    if plan.proposals:
        inputs.append(Input(settings["targets.proposals"], plan.proposals.digest))
    return Job(FORMAT_VERSION, inputs, settings, images)


def _writer_for(store: Location) -> StoreWriter:
    if is_url(store):
        raise StoreError(
            "The output is a URL, but stores are written to a file system only. "
            "Give a path, and copy the finished store afterwards."
        )
    return StoreWriter(Path(absolute(store)))


def _images_folder(images: Location | None) -> str | None:
    if images is None:
        return None
    folder = absolute(images)
    if not os.path.isdir(folder):
        raise InputError(f"{images}: this is not a folder. Give the folder that holds the images.")
    return folder


def _refuse_other_job(writer: StoreWriter, owner: Job, job: Job) -> None:
    if differences := owner.differences(job):
        state = "a finished" if writer.is_finished() else "an unfinished"
        raise StoreError(
            f"{writer.root}: this is {state} store, made with {'; '.join(differences)}. "
            "Pass --overwrite (overwrite=True) to replace it, or choose another output path."
        )


def _survey(cluster: Cluster, plan: Plan, progress: Progress) -> Plan:
    """Check all the geometry before anything is written, and learn which images are empty."""
    layout = plan.layout()
    arguments = (
        (partition, (plan.file, plan.config, plan.batch(layout, partition)))
        for partition in range(layout.partitions)
    )
    results = {}
    with progress.stage("Checking", layout.images) as advance:
        for partition, result in cluster.run(survey_partition, arguments):
            results[partition] = result
            advance(layout.images_in(partition))
    in_order = [results[partition] for partition in range(layout.partitions)]
    objects = np.concatenate([counts for counts, _ in in_order])
    problems = [problem for _, found in in_order for problem in found]
    kinds = Counter(problem.kind for problem in problems)
    refuse_if_mostly_odd(plan.file, plan.config.objects, int(objects.sum()), kinds)
    return plan.without_empty_images(objects, problems) if plan.config.images.skip_empty else plan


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
        plan.file, job.id, plan.config, layout, plan.background_label, writer, cluster.device
    )
    devices: Counter[str] = Counter()
    pending = [index for index in range(layout.partitions) if writer.record(index) is None]
    arguments = (
        (index, (assignment, index, plan.batch(layout, index), [] if index else plan.problems))
        for index in pending
    )
    done = layout.images - sum(map(layout.images_in, pending))
    with progress.stage("Rendering", layout.images, done) as advance:
        for partition, device in cluster.run(write_partition, arguments):
            devices[device] += layout.images_in(partition)
            advance(layout.images_in(partition))
    return devices
