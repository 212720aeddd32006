"""Turn a folder of finished partitions into a store that opens."""

from msgspec.structs import replace

import workflow
from workflow.annotations.findings import add_tallies, refuse_if_mostly_suspicious
from workflow.store.layout import Layout
from workflow.store.manifest import FORMAT_VERSION, Counts, Job, Manifest, Record
from workflow.store.metadata import metadata_documents
from workflow.store.writer import StoreWriter
from workflow.tasks.plan import Plan


def finalise(
    writer: StoreWriter, job: Job, plan: Plan, layout: Layout, records: list[Record]
) -> Manifest:
    counts = Counts.total(record.counts for record in records)
    tally = add_tallies(record.tally for record in records)
    refuse_if_mostly_suspicious(plan.data.title, plan.config.objects, tally)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        written_by=workflow.__version__,
        job=job,
        classes=plan.classes(),
        layout=_with_table_lengths(layout, records),
        counts=counts,
        omissions=plan.omissions(),
        size=sum(shard.size for record in records for shard in record.shards.values()),
    )
    writer.commit(metadata_documents(manifest))
    return manifest


def _with_table_lengths(layout: Layout, records: list[Record]) -> Layout:
    arrays = dict(layout.arrays)
    for path, spec in arrays.items():
        if spec.is_table:
            longest = max(record.rows[path] for record in records)
            arrays[path] = replace(spec, shape=(spec.shape[0], longest, *spec.shape[2:]))
    return replace(layout, arrays=arrays)
