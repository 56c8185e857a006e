"""The first part of an on-policy update: making samples, scoring them, and pooling the rewards of all ranks."""

import math
from functools import partial

import torch

from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.passes import reseeded, seed_dropout
from shardtrain.algorithms.rewards import Media, Reward
from shardtrain.data.batches import Batch
from shardtrain.data.fields import video_among
from shardtrain.data.media.images import to_image
from shardtrain.distributed.device import send, use_in_this_thread
from shardtrain.families.base.draws import Draws
from shardtrain.methods.context import ROLLOUT
from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.training.progress import DIVERGENCE_ADVICE, Diverged
from shardtrain.training.runtime import Runtime
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import HEAD_START_SECONDS, grace_period, note_progress
from shardtrain.utils.threads import in_background

# A reward that hangs is given up before the watchdog would end the job, which leaves time to save.
_SHARE_OF_TIMEOUT = 0.5


class Rollouts:
    """An update's samples. All of a prompt's are made on one rank, so the global batch counts prompts."""

    def __init__(self, runtime: Runtime, state: TrainState, algorithm: OnPolicy) -> None:
        self._world, self._state, self._algorithm = runtime.world, state, algorithm
        self._stop = runtime.stop
        self._seconds = _SHARE_OF_TIMEOUT * runtime.config.timeout_seconds
        for reward in algorithm.rewards:
            with grace_period():  # A download may take long.
                self._world.node_by_node(partial(reward.load, self._world.device))

    def __call__(self, batches: list[Batch]) -> tuple[list[Batch], dict[str, float]]:
        """Return a batch for each sample of these prompts, and the mean rewards. Every rank must call this."""
        algorithm, numbers = self._algorithm, range(self._algorithm.passes_per_batch)
        groups = [[reseeded(batch, "rollout", number) for number in numbers] for batch in batches]
        with grace_period(HEAD_START_SECONDS), self._state.computing(), torch.no_grad():
            latents = [list(map(self._sample, group)) for group in groups]
        for model in self._state.models.loaded.values():
            reshard(model)  # Gathered weights would share the device with decoding.
        scores = self._scores(batches, latents)
        # By prompt, reward and sample, in an order that does not depend on the ranks.
        table = torch.tensor([scores[seed] for seed in sorted(scores)], dtype=torch.float64)
        totals = torch.einsum("prs,r->ps", table, torch.tensor([*algorithm.rewards.values()], dtype=torch.float64))
        advantages = dict(zip(sorted(scores), algorithm.advantages(totals).float(), strict=True))
        scored = []
        for prompts, group, made in zip(batches, groups, latents, strict=True):
            own = send(torch.stack([advantages[seed] for seed in prompts.seeds], dim=1), self._world.device)
            for batch, samples, values in zip(group, made, own, strict=True):
                rollout = {"latents": samples, "advantages": values}
                scored.append(batch._replace(encoded=batch.encoded | {ROLLOUT: rollout}))
        means = zip(algorithm.rewards, table.mean(dim=(0, 2)).tolist(), strict=True)
        return scored, {"reward": totals.mean().item(), **{f"reward_{reward.name}": mean for reward, mean in means}}

    def _sample(self, batch: Batch) -> torch.Tensor:
        self._stop.raise_if_agreed()  # An update's sampling may outlast a scheduler's warning.
        algorithm, models, device = self._algorithm, self._state.models.loaded, self._world.device
        seed_dropout(batch, device)
        sent = algorithm.method.to_device(models, batch, device)
        return algorithm.sample(algorithm.context(None, models, sent, Draws(batch.seeds, device)))

    def _scores(self, batches: list[Batch], latents: list[list[torch.Tensor]]) -> dict[int, list[list[float]]]:
        """Return what each reward gives the samples of all ranks' prompts, by the prompt's seed."""
        channel, context, own = self._world.channel, self._state.models.layout.context, {}
        rows = [(batch, made, row) for batch, made in zip(batches, latents, strict=True) for row in range(len(made[0]))]
        with channel.sharing_failure():
            # The ranks of a context group have the same samples, and share the scoring.
            for batch, made, row in rows[self._world.rank % context :: context]:
                samples, prompt = [self._decoded(each[row : row + 1]) for each in made], batch.captions[row]
                rewards = self._algorithm.rewards if all(samples) else ()
                own[batch.seeds[row]] = [self._score(reward, samples, prompt) for reward in rewards]
        scores = {seed: values for each in channel.gather(own) for seed, values in each.items()}
        if not all(scores.values()):
            raise Diverged(f"the samples after update {self._state.progress.step} are not finite. {DIVERGENCE_ADVICE}")
        return scores

    @torch.no_grad()
    def _decoded(self, latents: torch.Tensor) -> Media:
        """Decode one sample. One that is not finite has no frames."""
        note_progress()
        pixels = self._algorithm.family.codec.decode(self._state.models.loaded, latents)[0].cpu()
        if not pixels.isfinite().all():
            return []
        frames = [to_image(frame.numpy()) for frame in pixels.view(3, -1, *pixels.shape[-2:]).clamp(0, 1).unbind(1)]
        return frames if video_among(self._algorithm.method.fields) else frames[0]

    def _score(self, reward: Reward, samples: list[Media], prompt: str) -> list[float]:
        note_progress()
        subject = f'--reward {reward.name}, on the samples of "{prompt[:60]}",'
        scoring = in_background("reward", partial(self._call, reward, samples, prompt))
        try:
            scores = scoring.result(self._seconds)
        except Exception as error:
            if not scoring.done():
                raise ShardtrainError(
                    f"{subject} gave no answer in {self._seconds:g} s. See --timeout_seconds."
                ) from None
            raise ShardtrainError(f"{subject} failed with {type(error).__name__}: {error}") from error
        if len(scores) != len(samples) or not all(map(math.isfinite, scores)):
            raise ShardtrainError(f"{subject} must give {len(samples)} finite numbers, and gave {scores[:8]}")
        return scores

    @torch.no_grad()
    def _call(self, reward: Reward, samples: list[Media], prompt: str) -> list[float]:
        use_in_this_thread(self._world.device)
        return [float(score) for score in reward.score(samples, prompt)]
