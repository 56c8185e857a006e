"""A plug-in with a smooth reward, and one that goes wrong on request."""

import os
import time
from dataclasses import dataclass

import numpy as np

from shardtrain.plugin import Reward, register, setting, settings_group


@register
class Brightness(Reward):
    name = "brightness"

    def score(self, samples, prompt):
        return [np.asarray(sample).mean() for sample in samples]


@settings_group("Faults")
@dataclass(frozen=True)
class FaultSettings:
    reward_fault: str = setting("", "What the last rank's third call does.")


@register
class Faulty(Brightness):
    name = "faulty"
    settings_groups = (FaultSettings,)
    calls = 0

    def score(self, samples, prompt):
        self.calls += int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        fault = self.settings(FaultSettings).reward_fault if self.calls == 3 else ""
        if fault == "raise":
            raise KeyError("no such face")
        if fault == "hang":
            time.sleep(3600)
        return [float("nan") if fault == "nan" else score for score in super().score(samples, prompt)]
