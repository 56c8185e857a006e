"""The ranks that share the tokens of the same samples, and what they send each other."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(eq=False)
class ContextGroup:
    size: int
    rank: int = 0
    # The planner has none: it needs only the shapes of what would arrive, and the count of what would be sent.
    group: dist.ProcessGroup | None = None
    sent_bytes: int = 0

    def shares(self, tokens: int) -> list[int]:
        """Return how many of so many tokens each rank takes."""
        return [tokens // self.size + (rank < tokens % self.size) for rank in range(self.size)]

    def cut(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Return this rank's tokens. They are a copy, since a view would keep the whole alive."""
        return tensor.tensor_split(self.size, dim)[self.rank].clone(memory_format=torch.contiguous_format)

    def gather(self, tensor: torch.Tensor, dim: int, shares: list[int]) -> torch.Tensor:
        """Invert `cut`. Each rank's tokens get the sum of all ranks' gradients."""
        own = tensor.movedim(dim, 0)
        return _AllToAll.apply(torch.cat([own] * self.size), self, [len(own)] * self.size, shares).movedim(0, dim)

    def by_heads(self, tensor: torch.Tensor, shares: list[int]) -> torch.Tensor:
        """Trade all heads of this rank's tokens for its heads of all tokens, both as [batch, heads, tokens, width]."""
        outgoing = tensor.unflatten(1, (self.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return _AllToAll.apply(outgoing, self, [tensor.shape[2]] * self.size, shares).permute(1, 2, 0, 3)

    def by_tokens(self, tensor: torch.Tensor, shares: list[int]) -> torch.Tensor:
        """Invert `by_heads`."""
        own = shares[self.rank]
        arrived = _AllToAll.apply(tensor.permute(2, 0, 1, 3), self, shares, [own] * self.size)
        # Tokens before heads in memory, as attention kernels leave them, so that merging the heads copies nothing.
        return arrived.unflatten(0, (self.size, own)).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def all_to_all(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send so many rows to each rank, and return the rows that arrive."""
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        outgoing = tensor.contiguous()
        self.sent_bytes += tensor.nbytes * (sum(sent) - sent[self.rank]) // max(1, sum(sent))
        if self.group is not None:
            dist.all_to_all_single(result, outgoing, received, sent, self.group)
        return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ContextGroup, sent: list[int], received: list[int]) -> Any:
        ctx.route = group, sent, received
        return group.all_to_all(tensor, sent, received)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        group, sent, received = ctx.route
        return group.all_to_all(gradients[0], received, sent), None, None, None
