"""Fine-tuning all of the denoiser's weights."""

from pathlib import Path
from typing import Any

from diffusers.models.embeddings import GaussianFourierProjection

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.model_files import model_export
from shardtrain.families.base.support import FineTuningSupport
from shardtrain.methods.method import Blueprints, Method, PipelineMaker


class Full(Method):
    name = "full"
    title = "Fine-tuned weights"
    requires = FineTuningSupport
    honours = (*Method.caption_settings, *Method.dreambooth_settings)
    defaults = {
        **Method.fine_tuning_defaults,
        "output_dir": "sd-model-finetuned",
        "validation_epochs": 1,
    }
    leaves_pipeline = takes_control = True

    def prepare(self, blueprints: Blueprints) -> None:
        for component in self.trained_components():
            model = blueprints[component].model.requires_grad_(True)
            for module in model.modules():
                if isinstance(module, GaussianFourierProjection):
                    module.requires_grad_(False)  # Random frequencies, which the stock class never trains.

    def exports(self, blueprints: Blueprints) -> list[Export]:
        models = {component: blueprints[component].model for component in self.trained_components()}
        return [
            model_export(model, component, model.state_dict(keep_vars=True), f"{component}.")
            for component, model in models.items()
        ]

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        return self.load_components(folder, make_pipeline)

    def usage(self, result: str) -> list[str]:
        return self.pipeline_usage(result)
