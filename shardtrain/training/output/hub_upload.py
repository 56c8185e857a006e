"""The upload of --push_to_hub."""

from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import CommitOperationAdd, HfApi

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import grace_period

_HUB_ERRORS = (HTTPError, OSError, ValueError)


def create_repository(config: TrainConfig) -> str:
    """Create the repository, and return its full id. This is done first, so that a missing token costs no run."""
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    try:
        return (
            HfApi(token=config.hub_token)
            .create_repo(name, private=config.hub_private_repo or None, exist_ok=True)
            .repo_id
        )
    except _HUB_ERRORS as error:
        raise ShardtrainError(
            f"--push_to_hub: cannot create {name}: {_without_token(error, config)}. Log in with `hf auth login`."
        ) from None


@grace_period()
def upload(config: TrainConfig, repository: str, files: list[Path]) -> None:
    """Upload exactly `files`, and never checkpoints, logs, or whatever else is in the run's folder."""
    run = Path(config.output_dir)
    operations = [CommitOperationAdd(path.relative_to(run).as_posix(), path) for path in files]
    try:
        HfApi(token=config.hub_token).create_commit(repository, operations, commit_message="Add the trained model")
    except _HUB_ERRORS as error:
        raise ShardtrainError(
            f"the result is in {run}, but could not be uploaded to {repository}: {_without_token(error, config)}. "
            "Run again with --resume_from_checkpoint latest to retry."
        ) from None


def _without_token(error: Exception, config: TrainConfig) -> str:
    text = " ".join(str(error).split())
    return text.replace(config.hub_token, "***") if config.hub_token else text
