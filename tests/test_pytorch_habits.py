"""What someone who comes from PyTorch tries first. Each mistake fails, and its message names the fix."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

x = np.ones((2, 3), np.float32)
NCHW, OIHW = np.ones((1, 3, 8, 8), np.int8), np.ones((4, 3, 3, 3), np.int8)
FIXES = {
    "q.q_scale()": "q.scale",
    "q.q_zero_point()": "q.zero_point",
    "q.q_per_channel_scales()": "q.scale",
    "q.dequantize()": "jaxq.dequantize(q)",
    "q.numpy()": "jaxq.dequantize(q)",
    "q.view(3, 2)": "q.reshape",
    "q.permute(1, 0)": "q.transpose",
    "q.unsqueeze(0)": "q[None]",
    "image.transpose(1, 2)": "all 4 axes in their new order",
    "q.to('cuda')": "jax.device_put",
    "q.relu_()": "jaxq.relu(q)",
    "q.backward()": "jax.grad",
    "q / 2": "q * (1 / x)",
    "-q": "-1 * q",
    "q > 0": "jaxq.dequantize(q)",
    "jnp.asarray(x) / q": "jaxq.dequantize(q)",
    "q[0] = 1": ".at[i].set(value)",
    "jnp.sin(q)": "jaxq.dequantize(q)",
    "jax.nn.softmax(q)": "jaxq.dequantize(q)",
    "np.asarray(q)": "jaxq.dequantize(q)",
    "jaxq.relu(x)": "jaxq.quantize(x, scale)",
    "jaxq.relu(q, inplace=True)": "donate_argnums",
    "jaxq.relu(q, True)": "It takes relu(q)",
    "jaxq.leaky_relu(q, 0.1, True)": "no inplace",  # or True would be a scale of 1
    "jaxq.add(q, q, out=q)": "donate_argnums",
    "jaxq.add(q, q, scale=0.5, zero_point=0)": "Write out_scale=. Write out_zero_point=",
    "jaxq.prelu(q, x[0], dim=1)": "Write axis=",
    "jaxq.quantize(x, x[0])": "axis=-1",
    "jaxq.quantize(x, 0.5, jaxq.quint8)": "dtype=",
    "jaxq.quantize_per_tensor(x, 0.5, 128)": "jaxq.quint8",
    "jaxq.quantize_per_channel(x, x[0], 0)": "zero_points, axis, dtype",
    "jaxq.quantize_per_channel(x, x[0], 0, jaxq.qint8)": "axis ahead of dtype",
    "jaxq.fake_quantize(x, 0.5, 0, quant_min=0, quant_max=127)": "jaxq.QType(7)",
    "float(jaxq.mean(q))": "jaxq.dequantize(q)",
    "q.block_until_ready()": "jax.block_until_ready(q)",
    "jaxq.quantize(x, symmetric=False)": "jaxq.choose_qparams",
    "jaxq.matmul(q, q.T, np.zeros(2))": "bias=",
    "jaxq.matmul(q, q)": "b.T",
    "jaxq.conv(image, kernel)": "('NCHW', 'OIHW', 'NCHW')",
    "jaxq.conv(image, kernel, stride=2, dilation=2)": "Write strides=. Write rhs_dilation=",
    "jaxq.max_pool(image, kernel_size=2, stride=2)": "Write window=. Write strides=",
    "q.sigmoid()": "jaxq.elementwise(jax.nn.sigmoid, q, out_scale)",
    "jaxq.pad(image, (1, 1, 1, 1))": "a pair for each of the 4 axes",
    "jaxq.pad(q, 1, 'replicate')": "is 'edge'",
    "jaxq.resize(image, size=(16, 16), mode='nearest')": "Write shape=. Write method=",
    "jaxq.resize(image, (16, 16))": "the batch and channels too",
    "jaxq.mean(q, dim=1, keepdim=True)": "Write axis=. Write keepdims=",
    "jaxq.concatenate([q, q], dim=1)": "Write axis=",
    "jaxq.matmul(q, q.T, out=q)": "donate_argnums",
    "jaxq.save({'q': q}, 'model.pt')": "The path comes first",
}
TORCH_FIXES = {
    "jaxq.quantize_per_tensor(x, 0.5, 0, torch.qint8)": "jaxq.qint8",
    "jaxq.quantize(x, 0.5, torch.qint8)": "dtype=jaxq.qint8",
    "jaxq.dequantize(q, torch.float32)": "jnp.float32",
    "jaxq.quantize(torch.ones(2), 0.5)": ".detach().numpy()",
    "q + torch.ones(3)": ".detach().numpy()",
    "jaxq.relu(t)": "jaxq.QTensor(t.int_repr().numpy(), t.q_scale(), t.q_zero_point())",
    "jaxq.add(t, t, 0.5, 0)": "jaxq.QTensor(t.int_repr().numpy(), t.q_scale(), t.q_zero_point())",
}


def message_of(mistake, **names):
    q, image, kernel = (jaxq.QTensor(codes, 0.5) for codes in (x.astype(np.int8), NCHW, OIHW))
    with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
        exec(mistake, dict(names, jax=jax, jnp=jnp, np=np, jaxq=jaxq, x=x, q=q, image=image, kernel=kernel))
    return str(caught.value)


@pytest.mark.parametrize("mistake", FIXES)
def test_the_message_names_the_fix(mistake):
    assert FIXES[mistake] in message_of(mistake)


def test_the_message_names_the_fix_for_pytorchs_own_objects():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated its quantized tensors
        t = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    for mistake, fix in TORCH_FIXES.items():
        assert fix in message_of(mistake, torch=torch, t=t)


@pytest.mark.parametrize("mistake", ["q.int_repr()", "q.size()"])
def test_a_property_that_is_called_gets_pythons_message(mistake):
    assert "not callable" in message_of(mistake)


def test_hints_leave_other_errors_alone():
    assert message_of("q.nothing") == "'QTensor' object has no attribute 'nothing'"
    assert "It takes" not in message_of("jaxq.relu(x)")
    assert "Write" not in message_of("jaxq.relu(q, dim=0)")  # relu has no axis either
