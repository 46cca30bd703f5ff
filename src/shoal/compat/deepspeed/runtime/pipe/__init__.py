"""DeepSpeed's pipeline interface, over `Engine.forward_backward`."""

from shoal.compat.deepspeed.runtime.pipe import engine, module, topology
from shoal.compat.deepspeed.runtime.pipe.module import LayerSpec, PipelineModule, TiedLayerSpec
from shoal.compat.deepspeed.runtime.pipe.topology import ProcessTopology

__all__ = [
    "LayerSpec",
    "PipelineModule",
    "ProcessTopology",
    "TiedLayerSpec",
    "engine",
    "module",
    "topology",
]
