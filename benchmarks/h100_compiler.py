"""XLA's optimizer for an H100, on a machine with no card. It gives HLO, with no autotuning, and runs nothing.

It needs JAX's CUDA plugin, and the environment that `make bench-h100` sets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from benchmarks import hlo

# An H100 SXM, under the names of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80995 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _DEVICE.items())} }}
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 10 }}
"""
# From JAX 0.12.2, a convolution becomes a fusion that cuDNN takes only where there is a card. Without one, XLA writes a
# plain loop for it, also in float, and that loop does not compile for int8. This option gives cuDNN's call instead.
_OPTIONS = {"xla_gpu_experimental_enable_conv_fusion": False}


class Program(NamedTuple):
    text: str
    scratch_bytes: int

    @property
    def launches(self) -> list[hlo.Launch]:
        return hlo.launches(self.text)

    @property
    def bytes_moved(self) -> float:
        return sum(launch.bytes_moved * launch.runs for launch in self.launches)


def compile_for_h100(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Program:
    """Only the shapes and types of `args` are read."""
    (card,) = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices
    on_card = jax.NamedSharding(jax.sharding.Mesh([card], "card"), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), args)
    compiled = jax.jit(fn, **jit_options).lower(*args).compile(_OPTIONS)
    return Program(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes)
