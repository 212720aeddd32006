"""Track how far a loader has come, and where its next loop starts."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from workflow.ops.arrays import Call


class Position(NamedTuple):
    """An epoch, and how many of its images have been yielded."""

    epoch: int
    position: int = 0


# Each batch, with the position after it.
Batches = Generator[tuple[Position, Any], None, None]


class EpochCounter:
    """Counts a loader's epochs, and the images of the present one.

    has_steps: whether an epoch has any step from a position on.
    start: where the next loop starts. It is within an epoch only after `restore`.
    """

    def __init__(self, is_training: bool, has_steps: Callable[[int], bool]) -> None:
        self._is_training, self._has_steps = is_training, has_steps
        self._reached = self.start = Position(0)
        self._peeks: dict[object, Position] = {}  # open loops that have yielded only one batch
        self._is_restored = False  # from a state, and no loop has continued from there yet
        self._is_from_trainer = False  # a trainer has set the next loop's epoch
        self._trainer_offset = 0  # how far its epoch numbers are ahead of ours

    @property
    def reached(self) -> Position:
        """The position after the last batch that was yielded, which a checkpoint saves."""
        return [self._reached, *self._peeks.values()][-1]

    @reached.setter
    def reached(self, position: Position) -> None:
        self._reached = position
        self._peeks.clear()

    def restore(self, position: Position) -> None:
        self.reached = self.start = position
        self._is_restored, self._is_from_trainer = True, False

    def set_epoch(self, number: int) -> None:
        if number != self.start.epoch:
            self.start = Position(number)
        self.reached, self._is_restored = self.start, False

    def set_trainer_epoch(self, number: int) -> None:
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
        self._is_from_trainer = True

    def loop(self, batches_from: Callable[[Position], Batches]) -> Generator[Any, None, None]:
        """The next epoch. Its start is chosen on the first `next`: Lightning calls `iter` early."""
        start = self._next_start()
        yield from self.epoch(start, batches_from(start), may_be_peek=not self._is_from_trainer)
        if self.start == self._after(start):
            self.reached = self.start

    def epoch(
        self, start: Position, batches: Batches, *, may_be_peek: bool = False
    ) -> Generator[Any, None, None]:
        """Yield one epoch's batches. The epoch counts as consumed once a second is asked for.

        may_be_peek: if the caller leaves before that, `reached` goes back to what it was too.
        """
        planned, key = self.start, object()
        with closing(batches):
            first = next(batches, None)
            position, batch = first or (start, None)
            if may_be_peek:
                self._peeks[key] = position
            else:
                self.reached, self._is_restored = position, False
            try:
                if first:
                    yield batch
            finally:
                self._peeks.pop(key, None)
            del first  # The batch's memory can then be reused.
            if self.start is planned:  # Otherwise the caller has chosen another meanwhile.
                self.reached = position
                self._consume(start)
            for self.reached, batch in batches:
                yield batch

    def stream(self, batches: Batches) -> Generator[Any, None, None]:
        """Yield batches of any number of epochs."""
        with closing(batches):
            for self.reached, batch in batches:
                self._consume(self.reached)
                yield batch

    def _consume(self, position: Position) -> None:
        self.start, self._is_restored, self._is_from_trainer = self._after(position), False, False

    def _next_start(self) -> Position:
        is_over = self._is_restored and not self._has_steps(self.start.position)
        return self._after(self.start) if is_over and self._is_training else self.start

    def _after(self, position: Position) -> Position:
        """The next epoch's start. Validation repeats its epoch, so that passes are comparable."""
        return Position(position.epoch + self._is_training)


class EpochSetter:
    """The loader's `sampler` and `batch_sampler`, on which Lightning calls `set_epoch`.

    Lightning expects both if there is one, and its DeepSpeed strategy reads `batch_size`.
    """

    def __init__(self, counter: EpochCounter, batch_size: int) -> None:
        self._counter, self.batch_size = counter, batch_size

    def set_epoch(self, epoch: int) -> None:
        self._counter.set_trainer_epoch(Call("set_epoch").integer("epoch", epoch, 0))
