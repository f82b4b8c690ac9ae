"""Exporting a converted model as an ONNX graph. This package needs the `onnx` extra, so `import jaxq` skips it."""

try:
    import onnx  # noqa: F401
    import onnx_ir  # noqa: F401
except ImportError as error:
    raise ImportError(f'Writing ONNX needs onnx and onnx-ir ({error}). Run: pip install "jaxq[onnx]"') from error
