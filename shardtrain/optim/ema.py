"""An exponential moving average of the weights. The ranks hold one copy of it between them."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from diffusers.training_utils import EMAModel

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import beside_queue, is_host, mark_queue, use_in_this_thread
from shardtrain.distributed.host_buffers import host_buffers
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.sharding.shards import LocalRows, local, local_rows
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.utils import foreach
from shardtrain.utils.threads import in_background


class Ema:
    """This rank's rows of its share of the averages, which it updates with no communication."""

    def __init__(self, weights: DataParallel, share: ReplicaShare, config: TrainConfig, device: torch.device) -> None:
        self._parameters, self._share, self._device = weights.parameters, share, device
        live = {name: weights.shards[name] for name in share.names}
        self._live = list(live.values())
        self._averages = {
            name: rows.to("cpu" if config.offload_ema else None, copy=True) for name, rows in live.items()
        }
        # An average on the host is fed through pinned buffers, by a thread that works during the next update.
        crosses = config.offload_ema and not config.cpu_offload and not is_host(device)
        self._landing = list(host_buffers(live, device).values()) if crosses else []
        self._pending: Future[None] | None = None
        # With no parameters: it is here for its decay curve, its step count and its settings.
        self._stock = EMAModel(
            [],
            decay=config.ema_max_decay,
            update_after_step=config.ema_update_after_step,
            use_ema_warmup=config.ema_warmup,
            inv_gamma=config.ema_inv_gamma,
            power=config.ema_power,
        )

    def wait(self) -> None:
        """Call this before the weights change. An offloaded average reads them while the next passes run."""
        self._settled()

    def update(self) -> None:
        self._stock.optimization_step += 1
        weight = 1 - self._stock.get_decay(self._stock.optimization_step)
        averages = list(self._settled().values())
        if self._landing:
            with beside_queue():
                foreach.copy_(self._landing, self._live, non_blocking=True)
                wait_for_copies = mark_queue(self._device)

            def average() -> None:
                use_in_this_thread(self._device)
                wait_for_copies()
                foreach.lerp_(averages, self._landing, weight)

            self._pending = in_background("ema", average)
        elif averages:
            foreach.lerp_(averages, self._live, weight)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages in the models for a block. Every rank must enter it.

        They trade places with the weights, which costs one tensor's memory. Other ranks may not know of an exception,
        so after one only each tensor's owner has its weights back: see `TrainState.recover`.
        """
        # Taken first, so that a lack of memory cannot keep the weights from coming back.
        spare = torch.empty_like(max(self._shards().values(), key=torch.numel)).view(-1)
        self._swap(spare)
        try:
            self._share.broadcast(self._shards())
            yield
        finally:
            self._swap(spare)
        self._share.broadcast(self._shards())

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._stock.state_dict().items() if key != "shadow_params"}

    def state(self) -> dict[str, LocalRows]:
        return {
            name: self._share.owned(replace(LocalRows.of(self._parameters[name]), rows=average))
            for name, average in self._settled().items()
        }

    def restore(self, stored: Weights, steps: int) -> None:
        self._stock.optimization_step = steps
        for name, average in self._settled().items():
            average.copy_(stored[name].read(local_rows(self._parameters[name])))

    def _settled(self) -> dict[str, torch.Tensor]:
        """Return the averages, once the last update has reached them."""
        if self._pending is not None:
            self._pending.result()
        return self._averages

    def _shards(self) -> dict[str, torch.Tensor]:
        return {name: local(parameter) for name, parameter in self._parameters.items()}

    def _swap(self, spare: torch.Tensor) -> None:
        shards = self._shards()
        for name, average in self._settled().items():
            held = spare[: average.numel()].view(average.shape).copy_(shards[name])
            shards[name].copy_(average)
            average.copy_(held)
