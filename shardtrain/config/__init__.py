"""One typed definition of each setting stands behind its flag, its YAML key and the reference page."""

# Importing a settings dataclass is what makes flags of it, and this is the order in which they are listed.
from shardtrain.config import schema  # isort: skip
from shardtrain.config import family_settings, method_settings, optimizer_settings

__all__ = ["family_settings", "method_settings", "optimizer_settings", "schema"]
