"""The short path to the classes that describe a pipeline."""

from shoal.compat.deepspeed.runtime.pipe import LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineModule", "TiedLayerSpec"]
