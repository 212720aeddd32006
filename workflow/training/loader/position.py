"""Track how far a loader has come, and where its next loop starts."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from workflow.ops.arrays import Call


class Place(NamedTuple):
    epoch: int
    position: int = 0


# Each batch, with the place after it.
Batches = Generator[tuple[Place, Any], None, None]


class Progress:
    """The loader's epoch counter.

    has_steps: whether an epoch has any step from a position on.
    start: where the next loop starts. It is within an epoch only after `restore`.
    """

    def __init__(self, is_training: bool, has_steps: Callable[[int], bool]) -> None:
        self._is_training, self._has_steps = is_training, has_steps
        self._reached = self.start = Place(0)
        self._looks: dict[object, Place] = {}  # the open loops that have had only one batch
        self._is_restored = False  # and no loop has gone on from there
        self._is_announced = False  # a trainer has said that a loop is coming
        self._trainer_offset = 0  # how far its epoch numbers are ahead of ours

    @property
    def reached(self) -> Place:
        """The place after the last batch that was handed over, which a checkpoint saves."""
        return [self._reached, *self._looks.values()][-1]

    @reached.setter
    def reached(self, place: Place) -> None:
        self._reached = place
        self._looks.clear()

    def restore(self, place: Place) -> None:
        self.reached = self.start = place
        self._is_restored, self._is_announced = True, False

    def set_epoch(self, number: int) -> None:
        if number != self.start.epoch:
            self.start = Place(number)
        self.reached, self._is_restored = self.start, False

    def announce(self, number: int) -> None:
        """Follow a trainer's epoch numbers, but let a restored state decide where to go on.

        Lightning counts an epoch that `max_steps` cut short as done, and then resumes within it.
        """
        if not self._is_training:
            return
        if self._is_restored:
            self.reached = self.start = self._next_start()
            self._trainer_offset = number - self.start.epoch
        else:
            self._trainer_offset = min(self._trainer_offset, number)
            self.set_epoch(number - self._trainer_offset)
        self._is_announced = True

    def loop(self, batches_from: Callable[[Place], Batches]) -> Generator[Any, None, None]:
        """The next epoch. Its start is chosen on the first `next`: Lightning calls `iter` early."""
        start = self._next_start()
        yield from self.epoch(start, batches_from(start), may_be_look=not self._is_announced)
        if self.start == self._after(start):
            self.reached = self.start

    def epoch(
        self, start: Place, batches: Batches, *, may_be_look: bool = False
    ) -> Generator[Any, None, None]:
        """Hand over one epoch's batches. It is used up once a second batch is asked for.

        may_be_look: if the caller leaves before that, `reached` goes back to what it was too.
        """
        planned, key = self.start, object()
        with closing(batches):
            first = next(batches, None)
            place, batch = first or (start, None)
            if may_be_look:
                self._looks[key] = place
            else:
                self.reached, self._is_restored = place, False
            try:
                if first:
                    yield batch
            finally:
                self._looks.pop(key, None)
            del first  # The batch's memory can then be reused.
            if self.start is planned:  # Otherwise the caller has chosen another meanwhile.
                self.reached = place
                self._use_up(start)
            for self.reached, batch in batches:
                yield batch

    def stream(self, batches: Batches) -> Generator[Any, None, None]:
        """Hand over batches of any number of epochs."""
        with closing(batches):
            for self.reached, batch in batches:
                self._use_up(self.reached)
                yield batch

    def _use_up(self, place: Place) -> None:
        self.start, self._is_restored, self._is_announced = self._after(place), False, False

    def _next_start(self) -> Place:
        is_over = self._is_restored and not self._has_steps(self.start.position)
        return self._after(self.start) if is_over and self._is_training else self.start

    def _after(self, place: Place) -> Place:
        """Validation repeats its epoch, so that its passes can be compared."""
        return Place(place.epoch + self._is_training)


class EpochSetter:
    """Stands in for the samplers of torch's `DataLoader`, which Lightning tells each epoch.

    It expects both if there is one, and its DeepSpeed strategy reads `batch_size`.
    """

    def __init__(self, progress: Progress, batch_size: int) -> None:
        self._progress, self.batch_size = progress, batch_size

    def set_epoch(self, epoch: int) -> None:
        self._progress.announce(Call("set_epoch").integer("epoch", epoch, 0))
