"""DMD2, DPO and NFT as plain single-process loops over stock diffusers, for SD and SD3.

The tests compare the trainer's results with these, and a benchmark its time. They share only the seeds of their draws.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler, FlowMatchEulerDiscreteScheduler, LCMScheduler
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardtrain.utils.seeds import derive_seed

# The denoiser's arguments for a batch's prompts.
Text = dict[str, Tensor]


def draw(seeds: Sequence[int], purpose: str, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    generators = (torch.Generator().manual_seed(derive_seed(seed, purpose)) for seed in seeds)
    return torch.stack([function(*arguments, generator=generator) for generator in generators])


def mean_of_each(values: Tensor) -> Tensor:
    return values.flatten(1).mean(dim=1)


class Plain:
    """A frozen base, and `model`: a copy of it in which something trains."""

    def __init__(self, pipeline: Any, model: Any, *, rate: float, epsilon: float = 1e-8, most_norm: float = 1) -> None:
        self.pipeline, self.model, self._options, self._most_norm = pipeline, model, (rate, epsilon), most_norm
        self.is_flow = isinstance(pipeline.scheduler, FlowMatchEulerDiscreteScheduler)
        self.base = pipeline.transformer if self.is_flow else pipeline.unet
        self.schedule = (type(pipeline.scheduler) if self.is_flow else DDPMScheduler).from_config(
            pipeline.scheduler.config
        )
        self.optimizer = self.new_optimizer(model)

    def new_optimizer(self, model: Any) -> torch.optim.AdamW:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self._options[0], eps=self._options[1], weight_decay=0, fused=True)

    def step(self, optimizer: torch.optim.AdamW) -> float:
        norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self._most_norm)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    def levels(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return `a` and `s` in `x_t = a x + s n`."""
        timesteps = timesteps.view(-1, 1, 1, 1)
        if self.is_flow:
            return 1 - timesteps / 1000, timesteps / 1000
        return self.schedule.alphas_cumprod[timesteps].sqrt(), (1 - self.schedule.alphas_cumprod[timesteps]).sqrt()

    def noised(self, clean: Tensor, seeds: list[int], name: str = "", among: Any = None) -> tuple[Tensor, ...]:
        """Return the noisy latents, their timesteps, and the ordinary target."""
        if among is not None:
            timesteps = torch.as_tensor(among)[draw(seeds, f"{name}timestep", torch.randint, len(among), ())]
        elif self.is_flow:
            timesteps = self.schedule.timesteps[(1000 * draw(seeds, f"{name}timestep", torch.rand, 1)[:, 0]).long()]
        else:
            timesteps = draw(seeds, f"{name}timestep", torch.randint, 1000, ())
        (signal, sigma), noise = self.levels(timesteps), draw(seeds, f"{name}noise", torch.randn, clean.shape[1:])
        return signal * clean + sigma * noise, timesteps, noise - clean if self.is_flow else noise

    def clean(self, prediction: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self.levels(timesteps)
        return noisy - sigma * prediction if self.is_flow else (noisy - sigma * prediction) / signal


def predict(model: Any, noisy: Tensor, timesteps: Tensor, text: Text) -> Tensor:
    return model(noisy, timestep=timesteps, **text).sample


class PlainDpo(Plain):
    def update(self, pairs: Tensor, text: Text, seeds: list[int], beta: float, weight: float = 0) -> dict[str, float]:
        """Take one step. `pairs` has the latents of all preferred pictures, and then of the rejected."""
        noisy, timesteps, target = self.noised(pairs, seeds * 2)
        text = {name: torch.cat([value, value]) for name, value in text.items()}
        with torch.no_grad():
            before = mean_of_each((predict(self.base, noisy, timesteps, text) - target).square()).chunk(2)
        now = mean_of_each((predict(self.model, noisy, timesteps, text) - target).square()).chunk(2)
        margin = (before[0] - now[0]) - (before[1] - now[1])
        loss = -logsigmoid(beta * margin).mean() + weight * now[0].mean()
        loss.backward()
        return {"loss": loss.item(), "grad_norm": self.step(self.optimizer)}


class PlainDmd2(Plain):
    def __init__(self, pipeline: Any, model: Any, *, steps: int, seed: int, **options: Any) -> None:
        super().__init__(pipeline, model, **options)
        self.critic, self._seed = deepcopy(model), seed
        self.critic_optimizer = self.new_optimizer(self.critic)
        if self.is_flow:
            last = self.schedule.timesteps[1000 - 1000 // steps].round().item()
            self.grid = torch.linspace(1000, last, steps)
        else:
            sampler = LCMScheduler(original_inference_steps=1000)
            sampler.set_timesteps(steps)
            self.grid = sampler.timesteps

    def sample(self, shape: Sequence[int], text: Text, seeds: list[int], last: int) -> Tensor:
        noisy, timesteps = draw(seeds, "step 0 noise", torch.randn, shape), self.grid[0].expand(len(seeds))
        for step in range(1, last + 1):
            with torch.no_grad():
                clean = self.clean(predict(self.model, noisy, timesteps, text), noisy, timesteps)
            noisy, timesteps, _ = self.noised(clean, seeds, f"step {step} ", self.grid[step : step + 1])
        return self.clean(predict(self.model, noisy, timesteps, text), noisy, timesteps)

    def update(
        self,
        number: int,
        shape: Sequence[int],
        texts: tuple[Text, Text],
        seeds: list[int],
        guidance: float,
        critics: int,
    ) -> dict[str, float]:
        """Step the student once, and then the critic. `texts` has the prompts and the negative prompts."""
        (text, negative), count, critic_loss = texts, len(self.grid), 0.0
        steps = [
            derive_seed(self._seed, "dmd2", number, n) % count if number else count // 2 for n in range(1 + critics)
        ]
        samples, every = self.sample(shape, text, seeds, steps[0]), self.schedule.timesteps
        with torch.no_grad():
            noisy, timesteps, _ = self.noised(samples, seeds, "score ", every[(every >= 20) & (every <= 980)])
            free, led = (predict(self.base, noisy, timesteps, each) for each in (negative, text))
            real = self.clean(free + guidance * (led - free), noisy, timesteps)
            fake = self.clean(predict(self.critic, noisy, timesteps, text), noisy, timesteps)
            gradient = (fake - real) / (samples - real).abs().mean(dim=(1, 2, 3), keepdim=True)
        loss = (samples - (samples - gradient).detach()).square().mean() / 2
        loss.backward()
        norm = self.step(self.optimizer)
        for place in range(1, 1 + critics):
            own = [derive_seed(seed, "phase", place) for seed in seeds]
            with torch.no_grad():
                noisy, timesteps, target = self.noised(self.sample(shape, text, own, steps[place]), own)
            error = (predict(self.critic, noisy, timesteps, text) - target).square().mean()
            error.backward()
            self.step(self.critic_optimizer)
            critic_loss += error.item() / critics
        return {"loss": loss.item(), "grad_norm": norm, "critic_loss": critic_loss}


class PlainNft(Plain):
    def __init__(self, pipeline: Any, model: Any, *, steps: int, group: int, beta: float, **options: Any) -> None:
        super().__init__(pipeline, model, **options)
        self.old, self._steps, self._group, self._beta = deepcopy(model), steps, group, beta

    def _sampler(self) -> Any:
        config = self.pipeline.scheduler.config
        if self.is_flow:
            sampler = FlowMatchEulerDiscreteScheduler.from_config(config)
            sampler.set_timesteps(sigmas=torch.linspace(1, 1 / self._steps, self._steps).tolist())
        else:
            sampler = DDIMScheduler.from_config(config, timestep_spacing="trailing", set_alpha_to_one=True)
            sampler.set_timesteps(self._steps)
        return sampler

    @torch.no_grad()
    def _sample(self, shape: Sequence[int], text: Text, seeds: list[int]) -> tuple[Tensor, list[Any]]:
        sampler, latents, vae = self._sampler(), draw(seeds, "rollout noise", torch.randn, shape), self.pipeline.vae
        for timestep in sampler.timesteps:
            prediction = predict(self.old, latents, timestep.expand(len(seeds)), text)
            latents = sampler.step(prediction, timestep, latents).prev_sample
        pixels = vae.decode(latents / vae.config.scaling_factor + (vae.config.shift_factor or 0)).sample
        return latents, self.pipeline.image_processor.postprocess(pixels)

    def update(
        self, number: int, shape: Sequence[int], text: Text, seeds: list[int], reward: Callable[[Any], float]
    ) -> dict[str, float]:
        group = [[derive_seed(seed, "rollout", member) for seed in seeds] for member in range(self._group)]
        samples, pictures = zip(*(self._sample(shape, text, own) for own in group), strict=True)
        rewards = torch.tensor([[reward(picture) for picture in each] for each in pictures], dtype=torch.float64)
        advantages = ((rewards - rewards.mean(dim=0)) / (rewards.std(correction=0) + 1e-4)).clamp(-5, 5).float()
        total = 0.0
        for own, clean, advantage in zip(group, samples, advantages, strict=True):
            loss = self._loss(clean, 1 / 2 + advantage / 10, text, own) / self._group
            loss.backward()
            total += loss.item()
        norm = self.step(self.optimizer)
        with torch.no_grad():
            for old, current in zip(self.old.parameters(), self.model.parameters(), strict=True):
                if current.requires_grad:
                    old.lerp_(current, 1 - min(0.001 * (number + 1), 0.5))
        return {"loss": total, "grad_norm": norm, "reward": rewards.mean().item()}

    def _loss(self, clean: Tensor, goodness: Tensor, text: Text, seeds: list[int]) -> Tensor:
        beta, (noisy, timesteps, _) = self._beta, self.noised(clean, seeds, among=self._sampler().timesteps)
        with torch.no_grad():
            old, reference = (predict(model, noisy, timesteps, text) for model in (self.old, self.base))
        own = predict(self.model, noisy, timesteps, text)
        errors = [
            self.clean(v, noisy, timesteps) - clean
            for v in (beta * own + (1 - beta) * old, (1 + beta) * old - beta * own)
        ]
        good, bad = (mean_of_each(each.square()) / mean_of_each(each.abs()).detach().clamp(min=1e-5) for each in errors)
        return (5 / beta * (goodness * good + (1 - goodness) * bad)).mean() + 1e-4 * (own - reference).square().mean()
