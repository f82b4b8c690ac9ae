"""A Pallas kernel for Hopper GPUs: half-precision rows times blocked int4 or int8 weights, `[out, in]`.

The weights are wgmma's left operand, the one that may come from registers, so each thread block computes a
transposed tile of the result. Codes less their zero points are exact in half precision, and each block's float32
sums are scaled afterwards, so no weight is rounded.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import block_count
from jaxq.kernels.matrix import Matrix

_CORES = 132  # An H100 or H200 has this many cores.
_OUTPUTS = 64  # A tile has this many outputs, which is what one wgmma takes.
_MOST_ROWS = 128  # With this many rows in a tile, two sets of sums take half of a thread's registers.
# At this size three thread blocks share a core, so one can dequantize while another multiplies.
_PIPELINE_BYTES = 2**16


class Tiling(NamedTuple):
    rows: int  # The number of input rows in a tile.
    depth: int  # The depth that one step of the pipeline covers.
    stages: int
    grid: tuple[int, int, int]  # The numbers of row tiles, output tiles and parts of the depth.


def supports(x: Array, w: Matrix) -> bool:
    whole_tiles = w.rows % _OUTPUTS == 0 and w.depth % 64 == 0 and w.block % 32 == 0
    # Only Hopper has wgmma. With no GPU here, the program is being compiled for another machine.
    hopper = jax.default_backend() != "gpu" or getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    return jax.__version_info__ >= (0, 12) and hopper and w.depth_axis == -1 and whole_tiles


def tiling(m: int, w: Matrix) -> Tiling:
    """Make enough tiles for every core, first by using fewer rows per tile and then by splitting the depth."""
    rows, columns = min(_MOST_ROWS, max(8, 2 ** (m - 1).bit_length())), w.rows // _OUTPUTS
    while rows > 32 and block_count(m, rows) * columns < _CORES:
        rows //= 2
    depth = math.gcd(w.depth, 256 if rows <= 32 else 128)
    steps, tiles = w.depth // depth, block_count(m, rows) * columns
    divisors = [n for n in range(1, steps + 1) if steps % n == 0]
    parts = next((n for n in divisors if n * tiles >= _CORES), steps)
    stage_bytes = depth * (_OUTPUTS // w.per_byte(-1) + 2 * rows)
    stages = min(steps // parts, max(2, _PIPELINE_BYTES // stage_bytes))
    return Tiling(rows, depth, stages, (block_count(m, rows), columns, parts))


def product(x: Array, w: Matrix, interpret: bool = False) -> Array:
    """Multiply `x` of shape `[m, depth]` by a stack of one matrix, giving float32 `[m, rows]`."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    assert w.scale is not None
    tile = tiling(len(x), w)
    steps = w.depth // tile.depth // tile.grid[2]
    run = math.gcd(w.block, tile.depth)  # This many codes in a step share a scale.
    load = max(run, 64)  # Mosaic cannot read fewer int4 codes from a wide tile without bank conflicts.
    shape = _OUTPUTS, tile.rows

    def kernel(x: Any, codes: Any, zero_point: Any, scale: Any, out: Any) -> None:
        i, j, part = (lax.axis_index(name) for name in ("rows", "outputs", "part"))
        outputs = pl.ds(j * _OUTPUTS, _OUTPUTS)

        def per_output(leaf: Any, block: Array) -> Array:
            column = leaf.at[outputs, block if leaf.shape[1] > 1 else 0]
            return plgpu.load(column, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

        def step(index: tuple[Array], x: Any, codes: Any, total: Array) -> Array:
            for start in range(0, tile.depth, run):
                block = lax.div((part * steps + index[0]) * tile.depth + start, jnp.int32(w.block))
                offset, factor = per_output(zero_point, block).astype(x.dtype), per_output(scale, block)
                if start % load == 0:
                    loaded = codes[:, start : start + load].astype(x.dtype)
                whole = loaded if load == run else loaded[:, start % load : start % load + run]
                whole -= lax.broadcast_in_dim(offset, whole.shape, (0,))

                def multiply(sums: Any, whole: Array = whole, start: int = start) -> Array:
                    plgpu.wgmma(sums, whole, x.at[:, start : start + run].transpose((1, 0)))
                    return sums[...]

                sums = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
                total += sums * lax.broadcast_in_dim(factor, shape, (0,))
            plgpu.commit_smem()  # Every thread must have read the codes before the next copy overwrites them.
            return total

        specs = [
            plgpu.BlockSpec((tile.rows, tile.depth), lambda k: (i, part * steps + k)),
            plgpu.BlockSpec((_OUTPUTS, tile.depth), lambda k: (j, part * steps + k)),
        ]
        zeros = jnp.zeros(shape, jnp.float32)
        loop = plgpu.emit_pipeline(
            step, grid=(steps,), in_specs=specs, max_concurrent_steps=tile.stages, init_carry=zeros
        )
        total = plgpu.layout_cast(loop(x, codes), plgpu.Layout.WGMMA)
        result = out.at[part, pl.ds(i * tile.rows, tile.rows), outputs].transpose((1, 0))
        result[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)

    codes = w.codes[0]
    if w.packed_axis is not None:
        codes = lax.bitcast_convert_type(codes, jnp.int4 if w.dtype.signed else jnp.uint4).reshape(w.rows, w.depth)
    grid = (jnp.broadcast_to(leaf[0], (w.rows, leaf.shape[2])) for leaf in (w.zero_point, w.scale))
    padded = jnp.pad(x, ((0, -len(x) % tile.rows), (0, 0)))
    parts = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tile.grid[2], len(padded), w.rows), jnp.float32),
        grid=tile.grid,
        grid_names=("rows", "outputs", "part"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(padded, codes, *grid)
    return parts[:, : len(x)].sum(0)
