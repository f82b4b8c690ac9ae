"""A list of operators as a `.tflite` file, through the schema that LiteRT ships."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxq.io.atomic import replacing
from jaxq.io.bitstream import to_stream
from jaxq.io.litert.model import Model
from jaxq.io.litert.writer import Buffer, Operator

try:
    import flatbuffers
    from ai_edge_litert import interpreter
    from ai_edge_litert import schema_py_generated as schema
except ImportError as error:
    raise ImportError('Writing a LiteRT file needs its schema. Run: pip install "jaxq[litert]"') from error

# The schema names an operator's options after the operator, except for these.
_OPTIONS = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"], "Reducer"),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], "MaximumMinimum"),
    "BATCH_MATMUL": "BatchMatMul",
}
_VERSIONS = {"BROADCAST_TO": 3}  # The interpreter knows no first version of this op.
_LARGEST_FILE = 2**31 - 2**24  # A flatbuffer's offsets have 31 bits, and its tables need some room too.


class _Builder(flatbuffers.Builder):
    def CreateNumpyVector(self, x: np.ndarray) -> int:
        """Kernels read constants in place, and need them aligned to 16 bytes. The generated code leaves that out."""
        self.Prep(16 if x.dtype == np.uint8 else 4, x.nbytes if x.dtype == np.uint8 else 0)
        return int(super().CreateNumpyVector(x))


def write(path: Path, model: Model) -> None:
    content = _serialized(model)
    try:
        resolver = interpreter.OpResolverType.BUILTIN_REF
        interpreter.Interpreter(model_content=content, experimental_op_resolver_type=resolver).allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise NotImplementedError(f"LiteRT refuses the model, so no file was written. It says: {error}") from None
    with replacing(path) as draft:
        draft.write_bytes(content)


def _serialized(model: Model) -> bytes:
    every = (x for operator in model.operators for x in (*operator.inputs, operator.output))
    places = {x: i for i, x in enumerate(dict.fromkeys([*model.inputs.values(), *every]))}
    names = {x: name for name, x in (*model.inputs.items(), *model.outputs.items())}
    contents = {b"": 0}  # Equal constants share their bytes.
    tensors = [
        _tensor(x, names.get(x, f"{x.name}:{i}"), contents.setdefault(_content(x), len(contents)))
        for x, i in places.items()
    ]
    if (size := sum(map(len, contents))) > _LARGEST_FILE:
        raise ValueError(f"The model's constants take {size:,} bytes, and the limit is 2 GB. Use 4-bit weights.")
    kinds = list(dict.fromkeys(operator.name for operator in model.operators))
    inputs, outputs = (
        [schema.TensorMapT(name, places[x]) for name, x in each.items()] for each in (model.inputs, model.outputs)
    )
    graph = schema.SubGraphT(
        tensors=tensors,
        inputs=[x.tensorIndex for x in inputs],
        outputs=[x.tensorIndex for x in outputs],
        operators=[_operator(operator, kinds.index(operator.name), places) for operator in model.operators],
        name="main",
    )
    codes = [getattr(schema.BuiltinOperator, kind) for kind in kinds]
    whole = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=_VERSIONS.get(kind, 1))
            for kind, code in zip(kinds, codes)
        ],
        subgraphs=[graph],
        description="jaxq",
        buffers=[schema.BufferT(data=np.frombuffer(each, np.uint8) if each else None) for each in contents],
        signatureDefs=[schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey="serving_default")],
    )
    builder = _Builder(size + 2**16)
    builder.Finish(whole.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _content(x: Buffer) -> bytes:
    if x.data is None or not x.is_packed:
        return b"" if x.data is None else x.data.astype(x.dtype.newbyteorder("<")).tobytes()
    return to_stream(x.data, 4).tobytes()


def _tensor(x: Buffer, name: str, buffer: int) -> Any:
    kind = getattr(schema.TensorType, "INT4" if x.is_packed else x.dtype.name.upper())
    tensor = schema.TensorT(shape=list(map(int, x.shape)), type=kind, buffer=buffer, name=name, hasRank=True)
    if x.scales is not None:
        scales = np.array(x.scales.scale, np.float32).ravel()
        zero_points = np.full(len(scales), x.scales.zero_point, np.int64)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=x.scales.axis
        )
    return tensor


def _operator(operator: Operator, kind: int, places: dict[Buffer, int]) -> Any:
    found = schema.OperatorT(kind, [places[x] for x in operator.inputs], [places[operator.output]])
    options = _OPTIONS.get(operator.name, operator.name.title().replace("_", "")) + "Options"
    if hasattr(schema.BuiltinOptions, options):
        found.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        found.builtinOptions = getattr(schema, f"{options}T")(**operator.options)
    return found
