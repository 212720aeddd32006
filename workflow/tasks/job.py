"""Drive one job from its annotation files to a finished store."""

import os
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from distributed import Client

from workflow.annotations.findings import refuse_if_mostly_suspicious
from workflow.annotations.subset import Subset
from workflow.config import ConfigSource, load_config
from workflow.errors import ClusterError, InputError, StoreError
from workflow.io.files import ReadError
from workflow.io.locations import Location, Locations, absolute
from workflow.io.urls import shown
from workflow.kernels.compiler import on_first_compile
from workflow.store.manifest import Job, Manifest
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster.client import Cluster, connect
from workflow.tasks.cluster.devices import DeviceChoice
from workflow.tasks.cluster.preflight import check_output
from workflow.tasks.finalise import finalise
from workflow.tasks.inputs import Inputs
from workflow.tasks.plan import Plan
from workflow.tasks.progress import Progress
from workflow.tasks.rounds import render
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
    storage_options: dict[str, Any] | None = None,
    progress: bool = True,
) -> Summary:
    """Render annotations' masks and targets into the Zarr store at `store`.

    annotations: a file, a folder, a glob, a URL or a zip's member; or a list of them to merge.
    images: the folder of the images, kept in the store for `Sample.image`; or one for each
        of `annotations`.
    subset: the ids or file names of the images to keep, or the path of a list of them.
    config: a preset's name, a TOML file's path, a mapping of settings, or a `Config`.
    client: a Dask client or a scheduler's address or file. By default a local cluster is
        started, which runs `workers` tasks at a time, or one for each core.
    device: "cuda" starts a worker for each GPU, or uses those of `client`'s workers. "auto" takes
        the GPU on dask-cuda workers, and the CPU elsewhere.
    overwrite: rebuild an existing store. It stays whole until the new input has proved valid.
    storage_options: for fsspec. They are for the first URL among `store`, `images` and the other
        input, and for the URLs like it; those under a protocol's name, as in {"s3": {...}}, are
        for every URL of that protocol. They are sent to the workers.
    progress: report on stderr while running.
    """
    started = time.monotonic()
    settings = load_config(config)
    writer = StoreWriter(absolute(store), storage_options)
    owner = writer.owner()
    inputs = Inputs(annotations, images, subset, settings, storage_options, absolute(store))
    reporter = Progress(progress)
    with (
        on_first_compile(lambda: reporter.say(_COMPILING)),
        connect(client, workers, device, inputs.size) as get_cluster,
    ):
        plan = Plan.make(inputs.read(get_cluster), settings, inputs.locator)
        job = plan.job(absolute(store))
        if owner is not None and not overwrite:
            _refuse_other_job(writer, owner, job)
        manifest = None if overwrite or owner is None else writer.result_of(owner)
        is_needed, devices = manifest is None, Counter[str]()
        if manifest is None:
            # An unfinished store of an earlier format cannot be continued, so it is begun again.
            replacing = owner is not None and (overwrite or owner.id != job.id)
            try:
                cluster = get_cluster()
                if client is not None or writer.is_remote:
                    check_output(cluster.client, cluster.workers, writer)
                if replacing or settings.images.skip_empty:
                    plan = _survey(cluster, plan, reporter)
                if replacing:
                    writer.clear()
                    replacing = False
                manifest, devices = _build(cluster, writer, job, plan, reporter)
            except (StoreError, ClusterError):
                # Another run of this job may have finished it, which ends this one's access.
                if replacing or (manifest := _finished_meanwhile(writer, job)) is None:
                    raise
        else:
            writer.require_present(manifest)
    seconds = time.monotonic() - started
    return Summary.of(shown(os.fspath(store)), manifest, devices, seconds, is_needed)


def _finished_meanwhile(writer: StoreWriter, job: Job) -> Manifest | None:
    with suppress(StoreError):
        return writer.result_of(job)
    return None


def _refuse_other_job(writer: StoreWriter, owner: Job, job: Job) -> None:
    if differences := owner.differences(job, writer.location):
        state = "a finished" if writer.is_finished() else "an unfinished"
        raise StoreError(
            f"{writer.root}: this is {state} store, made with {'; '.join(differences)}. "
            "Pass --overwrite (overwrite=True) to replace it, or choose another output path."
        )


def _survey(cluster: Cluster, plan: Plan, progress: Progress) -> Plan:
    """Check all the geometry before anything is written, and learn which images are empty."""
    found = survey(cluster, plan, progress)
    refuse_if_mostly_suspicious(plan.data.title, plan.config.objects, found.tally)
    if plan.config.images.skip_empty:
        return plan.without_empty_images(found.objects, found.of_empty_images)
    return plan


def _build(
    cluster: Cluster, writer: StoreWriter, job: Job, plan: Plan, progress: Progress
) -> tuple[Manifest, Counter[str]]:
    layout = plan.layout()
    writer.claim(job, layout)
    try:
        records, devices = render(cluster, writer, job, plan, layout, progress)
        return finalise(writer, job, plan, layout, records), devices
    except ReadError:
        raise
    except InputError:
        # This job can never finish, and what it wrote would be in the corrected one's way.
        if (owner := writer.owner()) and owner.id == job.id:
            writer.clear()
        raise
