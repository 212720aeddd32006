"""Have a cluster write the partitions that a store lacks."""

from collections import Counter

from workflow.annotations.batch_sources import BatchSource, loaded
from workflow.annotations.table import Batch
from workflow.errors import StoreError
from workflow.problems import Problem
from workflow.store.layout import Layout
from workflow.store.manifest import Job, Record
from workflow.store.writer import ForeignShard, StoreWriter
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.input_workers import InputWorkers
from workflow.tasks.partition import JobContext, write_partition
from workflow.tasks.plan import Plan

_ROUNDS = 3  # A partition that an earlier job's task got into is done again.


def render(
    workers: InputWorkers, writer: StoreWriter, job: Job, plan: Plan, layout: Layout
) -> tuple[list[Record], Counter[str]]:
    """Returns every partition's record, and how many images each kind of device rendered."""
    context = JobContext(
        plan.data.title,
        job.id,
        plan.config,
        layout,
        plan.background_label,
        writer,
        workers.cluster().device,
        plan.data.folders if plan.pixel_type else [],
    )

    def arguments(partition: int, batch: Batch | BatchSource) -> Arguments:
        return context, partition, batch, [] if partition else plan.problems

    devices: dict[int, str] = {}
    records = writer.records(job, layout)
    if kept := sum(map(layout.images_in, records)):
        workers.progress.say(f"Continuing: {kept:,} of {layout.images:,} images are done already.")
    for _ in range(_ROUNDS):
        pending = [index for index in range(layout.partitions) if index not in records]
        blocked = set()
        done = sum(map(layout.images_in, records))
        with workers.progress.stage("Rendering", layout.images, done) as advance:
            for partition, device in plan.run(
                workers, render_partition, layout, pending, arguments
            ):
                if device is None:
                    blocked.add(partition)
                    continue
                devices[partition] = device
                advance(layout.images_in(partition))
        writer.discard(blocked)
        records = writer.records(job, layout)
        if len(records) == layout.partitions:
            images: Counter[str] = Counter()
            for partition, device in devices.items():
                images[device] += layout.images_in(partition)
            return [records[index] for index in range(layout.partitions)], images
    raise StoreError(
        f"{writer.root}: {layout.partitions - len(records)} of {layout.partitions} partitions are "
        "not as their tasks wrote them. Every worker must see the same storage at this path, and "
        "nothing else may write there; the same command then continues."
    )


def render_partition(
    context: JobContext, partition: int, source: Batch | BatchSource, problems: list[Problem]
) -> str | None:
    """The name of the device that did it; None if another job's file is in the way."""
    batch = loaded(source)
    try:
        return write_partition(context, partition, batch, problems + batch.problems)
    except ForeignShard:
        return None
