"""Take a pretrained ResNet-18 in Flax to an int8 ONNX file, and run that in ONNX Runtime.

    python examples/resnet18.py

The weights are Hugging Face's timm/resnet18.a1_in1k (Apache-2.0), downloaded on first use. The photos are those that
scikit-learn and scikit-image ship, whose documentation credits them.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from safetensors.numpy import load_file

import jaxq

MODEL, SIDE = "timm/resnet18.a1_in1k", 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# "tight" is the finest grid that clips no weight.
RECIPE = jaxq.Recipe(weights=jaxq.Spec(jaxq.qint8, method="tight"), full_integer=True)


def conv_norm(x, features, size, stride, conv_name, norm_name):
    x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=conv_name)(x)
    return nn.BatchNorm(use_running_average=True, name=norm_name)(x)


class Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(conv_norm(x, self.features, 3, self.stride, "conv1", "bn1"))
        y = conv_norm(y, self.features, 3, 1, "conv2", "bn2")
        if self.stride > 1:
            x = conv_norm(x, self.features, 1, self.stride, "downsample_0", "downsample_1")
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """An ordinary float model. Nothing in it knows about quantization."""

    @nn.compact
    def __call__(self, images):
        x = nn.relu(conv_norm(images, 64, 7, 2, "conv1", "bn1"))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, features in enumerate((64, 128, 256, 512), 1):
            x = Block(features, 1 if stage == 1 else 2, name=f"layer{stage}_0")(x)
            x = Block(features, 1, name=f"layer{stage}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def classify(variables, images):
    return ResNet18().apply(variables, images)


def load_checkpoint():
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def as_variables(checkpoint):
    """PyTorch's names and layouts as Flax's."""
    flat = {}
    for name, array in checkpoint.items():
        *modules, kind = name.replace(".0", "_0").replace(".1", "_1").split(".")
        if kind.startswith("running_"):
            flat["batch_stats", *modules, kind.removeprefix("running_")] = array
        elif kind == "weight" and array.ndim > 1:
            flat["params", *modules, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif kind != "num_batches_tracked":
            flat["params", *modules, "scale" if kind == "weight" else kind] = array
    return jax.device_put(unflatten_dict(flat))


def load_photos():
    """Two sets with no photo in common: one to calibrate on, and one to test on."""
    from skimage import data
    from sklearn.datasets import load_sample_image

    calibration = [load_sample_image("china.jpg"), data.astronaut(), data.coffee(), data.immunohistochemistry()]
    test = [load_sample_image("flower.jpg"), data.chelsea(), data.rocket(), data.stereo_motorcycle()[0]]
    return calibration, test


def crops(photos, count, seed=0):
    """`count` random squares of each photo, of half its height or more, resized and normalized."""
    from PIL import Image

    rng, found = np.random.default_rng(seed), []
    for photo in photos * count:
        side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
        square = Image.fromarray(photo[top : top + side, left : left + side])
        found.append(np.asarray(square.resize((SIDE, SIDE), Image.Resampling.BICUBIC)))
    return (np.stack(found) / np.float32(255) - MEAN) / DEVIATION


def agreement(exact, found):
    """The share of images on which two models give the same class."""
    return np.mean(exact.argmax(-1) == found.argmax(-1))


def main():
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("resnet18.onnx"), help="where to save the model")
    path = parser.parse_args().out
    variables, (calibration, test) = as_variables(load_checkpoint()), (crops(each, 16) for each in load_photos())

    plan = jaxq.prepare(classify, variables, test[:1], recipe=RECIPE)
    qmodel = plan.convert(variables, plan.calibrate(variables, np.split(calibration, 8)))
    jaxq.onnx.save(path, plan, qmodel, test[:1])

    (logits,) = onnxruntime.InferenceSession(path).run(None, {"images": test})
    print(f"{path}: {path.stat().st_size:,} bytes. On {len(test)} crops in ONNX Runtime, it picks the class of")
    print(f"  plan.infer on {agreement(plan.infer(qmodel, test), logits):.0%},")
    print(f"  the float model on {agreement(jax.jit(classify)(variables, test), logits):.0%}.")


if __name__ == "__main__":
    main()
