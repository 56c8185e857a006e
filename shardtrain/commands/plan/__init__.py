"""The `plan` command, which says whether a run fits, and what it takes, from configs alone."""

from shardtrain.commands.plan.jobs import planned_job

__all__ = ["planned_job"]
