"""Take one job from its input to a finished store, whatever the output holds already."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from workflow.annotations.findings import refuse_if_mostly_suspicious
from workflow.config import Config
from workflow.errors import ClusterError, ImageError, InputError, StoreError
from workflow.io.files import ReadError
from workflow.io.scratch import Scratch
from workflow.store.manifest import FORMAT_VERSION, Job, Manifest
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster.client import Cluster
from workflow.tasks.cluster.preflight import check_output
from workflow.tasks.finalise import finalise
from workflow.tasks.input_workers import InputWorkers
from workflow.tasks.inputs import Inputs
from workflow.tasks.label_sources import read_label_map
from workflow.tasks.pixel_types import with_pixel_type
from workflow.tasks.plan import Plan, job_of
from workflow.tasks.progress import Progress
from workflow.tasks.rounds import render
from workflow.tasks.survey import survey

_PROBED_IMAGES = 4


class Driver:
    """owner: of the store that was there at the start. is_needed: it did not hold the result.

    notes: lines for the summary, about what the store itself does not record.
    """

    def __init__(
        self,
        writer: StoreWriter,
        owner: Job | None,
        overwrite: bool,
        inputs: Inputs,
        config: Config,
    ) -> None:
        self._writer, self._owner, self._overwrite = writer, owner, overwrite
        self._inputs, self._config = inputs, config
        self._keeps_scratch = True  # if the run fails, for the same command to continue with
        self.is_needed, self.devices = False, Counter[str]()
        self.notes: list[str] = []

    def run(
        self, cluster: Callable[[], Cluster], is_given: bool, scratch: Scratch, progress: Progress
    ) -> Manifest:
        @cache
        def check_access() -> None:
            if is_given or self._writer.is_remote:
                check_output(cluster().client, cluster().workers, self._writer)

        def open_scratch() -> Scratch:
            if is_given:
                check_access()
            return scratch.opened()

        workers = InputWorkers(cluster, is_given, self._inputs, open_scratch, progress)
        try:
            manifest = self._result(workers, check_access)
        except BaseException as error:
            is_final = isinstance(error, InputError) and not isinstance(error, ReadError)
            scratch.close() if self._keeps_scratch and not is_final else scratch.delete()
            raise
        scratch.delete(also_others=self.is_needed)
        return manifest

    def _result(self, workers: InputWorkers, check_access: Callable[[], None]) -> Manifest:
        writer, owner = self._writer, self._owner
        is_guarded = owner is not None and not self._overwrite
        was_finished = owner is not None and writer.is_finished()
        self._keeps_scratch = not was_finished  # A finished store is left as it was.
        if owner and is_guarded and was_finished and self._has_same_files(workers, owner):
            return self._existing(owner)
        try:
            plan = self._plan(
                workers, owner.format_version if owner and is_guarded else FORMAT_VERSION
            )
        except StoreError:
            # Another run may have finished the store, and so removed this one's scratch.
            if was_finished or not writer.is_finished() or not (owner := writer.owner()):
                raise
            workers.scratch.cache_clear()
            self._owner, self._overwrite = owner, False
            return self._result(workers, check_access)
        job = plan.job(writer.location)
        if owner and is_guarded:
            self._refuse_other_job(owner, job)
            if writer.result_of(owner):
                return self._existing(owner)
            if owner.format_version < FORMAT_VERSION:
                job = (plan := self._plan(workers, FORMAT_VERSION)).job(writer.location)
        # An unfinished store of an earlier format cannot be continued, so it is begun again.
        replacing = owner is not None and (self._overwrite or owner.id != job.id)
        self.is_needed = True
        try:
            check_access()
            if replacing or self._config.images.skip_empty:
                plan = _survey(workers, plan)
            if self._config.images.store:
                plan = with_pixel_type(workers, plan, decodes=replacing)
            if replacing:
                writer.clear()
                replacing, self._keeps_scratch = False, True
            manifest, self.devices = _build(workers, writer, job, plan)
        except (StoreError, ClusterError):
            # Another run of this job may have finished it, which ends this one's access.
            if replacing or (finished := _finished_meanwhile(writer, job)) is None:
                raise
            return finished
        self.notes = _absent_images(plan, writer)
        return manifest

    def _plan(self, workers: InputWorkers, format_version: int) -> Plan:
        data = self._inputs.read(workers, format_version=format_version)
        return Plan.make(data, self._config, self._inputs.locator, workers)

    def _has_same_files(self, workers: InputWorkers, owner: Job) -> bool:
        """Whether hashing the files, without indexing them, shows that this is `owner`'s job."""
        inputs, config, store = self._inputs, self._config, self._writer.location
        if config.targets.proposals or (digests := inputs.digests(workers)) is None:
            return False
        label_map = read_label_map(config.masks, inputs.locator)
        job = job_of(store, digests, config, inputs.folders.values(), label_map)
        return not owner.differences(job, store)

    def _existing(self, owner: Job) -> Manifest:
        if (manifest := self._writer.result_of(owner)) is None:
            raise StoreError(f"{self._writer.root}: it has been replaced meanwhile. Run again.")
        self._writer.require_present(manifest)
        return manifest

    def _refuse_other_job(self, owner: Job, job: Job) -> None:
        writer = self._writer
        if differences := owner.differences(job, writer.location):
            self._keeps_scratch = False
            state = "a finished" if writer.is_finished() else "an unfinished"
            is_only_moved = all(each.startswith("images folder") for each in differences)
            raise StoreError(
                f"{writer.root}: this is {state} store, made with {'; '.join(differences)}. "
                "Pass --overwrite (overwrite=True) to replace it, or choose another output path."
                + " workflow.open(store, images=...) needs no rebuild."
                * is_only_moved
            )


def _absent_images(plan: Plan, writer: StoreWriter) -> list[str]:
    """A note if none of a few images is in its folder. Only servers that the job uses are asked."""
    images, folders, places = plan.data.images, plan.data.folders, []
    for row in plan.images[:: -(-len(plan.images) // _PROBED_IMAGES)].tolist() if folders else ():
        folder, name = folders[images.folders[row]], images.file_names[row]
        is_elsewhere = folder.location.split("/")[:3] != writer.location.split("/")[:3]
        if images.columns["is_embedded"][row] or (folder.is_remote and is_elsewhere):
            continue
        with suppress(InputError):
            if folder.locate(name) is not None:
                return []
            places.append(folder.place(name))
    remedy = "Check --images; training will need them"
    return [f"Noted: no image was found, such as {place}. {remedy}" for place in places[:1]]


def _finished_meanwhile(writer: StoreWriter, job: Job) -> Manifest | None:
    with suppress(StoreError):
        return writer.result_of(job)
    return None


def _survey(workers: InputWorkers, plan: Plan) -> Plan:
    """Check all the geometry before anything is written, and learn which images are empty."""
    found = survey(workers, plan)
    refuse_if_mostly_suspicious(plan.data.title, plan.config.objects, found.tally)
    if plan.config.images.skip_empty:
        return plan.without_empty_images(found.objects, found.of_empty_images)
    return plan


def _build(
    workers: InputWorkers, writer: StoreWriter, job: Job, plan: Plan
) -> tuple[Manifest, Counter[str]]:
    layout = plan.layout()
    writer.claim(job, layout)
    try:
        records, devices = render(workers, writer, job, plan, layout)
        return finalise(writer, job, plan, layout, records), devices
    except (ReadError, ImageError):  # The annotations may be valid, so the work is kept.
        raise
    except InputError:
        # This job can never finish, and what it wrote would be in the corrected one's way.
        if (owner := writer.owner()) and owner.id == job.id:
            writer.clear()
        raise
