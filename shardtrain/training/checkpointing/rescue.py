"""Saving the last finished update of a run that is stopped, or that fails."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardtrain.distributed.device import synchronize
from shardtrain.distributed.faults.stop import Stopped
from shardtrain.distributed.world import World
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.progress import Diverged
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

# How long a rank that has failed waits for the others. Those that are stuck in a collective with it never come.
_PATIENCE_SECONDS = 10.0


@contextmanager
def saving_first(state: TrainState, checkpoints: Checkpoints, reporter: Reporter, world: World) -> Iterator[None]:
    """Save before any exception leaves the block, if the ranks can still agree. Every rank must enter it."""

    def save() -> None:
        state.recover()
        reporter.sync()
        checkpoints.save_now(state)

    try:
        yield
    except Stopped:
        save()
        raise
    except Diverged as error:
        # The fault may lie in the samples, so even these weights are kept, unless they are not finite themselves.
        with suppress(ShardtrainError):
            save()
        raise ShardtrainError(f"{error} {checkpoints.fall_back(state.progress.proven_step)}") from error
    except Exception as error:
        if not _all_can_save(error, state, world):
            checkpoints.let_finish()
            raise
        try:
            save()
        except (ShardtrainError, RuntimeError, OSError) as second:
            log.warning(f"the run has failed, and its last update could not be saved: {second}")
        else:
            if state.progress.step:
                log.info(
                    f"The run has failed, but all of its {state.progress.step:,} updates are saved. "
                    "Mend the cause, and repeat the command with --resume_from_checkpoint latest."
                )
        # A rank that left first would get the others killed before they had spoken.
        with suppress(RuntimeError):
            world.channel.meet(_PATIENCE_SECONDS)
        raise


def _all_can_save(error: Exception, state: TrainState, world: World) -> bool:
    channel = world.channel
    try:
        channel.share_failure(error, _PATIENCE_SECONDS)
        # A host runs ahead of its GPU, which may be waiting in a collective that another rank never began.
        synchronize(world.device)
        channel.meet(_PATIENCE_SECONDS)
        place = state.progress.step, len(state.progress.finished_phases)
        return set(channel.gather((place, state.is_changing))) == {(place, False)}
    except RuntimeError:
        return False
