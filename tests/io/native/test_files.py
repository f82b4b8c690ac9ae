import collections
import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxq
from jaxq import qnn
from jaxq.io.native import reader as file_reader

Pair = collections.namedtuple("Pair", "first second")
VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def codes_for(dtype, shape):
    """Steps through the type's codes, from both of its ends."""
    steps = np.arange(np.prod(shape, dtype=int)).reshape(shape) * 3 // 2 % (dtype.qmax - dtype.qmin + 1)
    return np.where(np.arange(steps.size).reshape(shape) % 2, dtype.qmax - steps, dtype.qmin + steps)


def tensor(dtype, shape, scale=0.5, zero_point=1, **granularity):
    return jaxq.QTensor(codes_for(dtype, shape), scale, zero_point, dtype, **granularity)


def expansion(bits, storage):
    scales = {f"blocks_scale{storage}": [2**bits, 2, 1, 3]}
    encoding = qnn.BlockwiseExpansion(0, [(0.0625, 0), (0.25, 0)], 2, bits, storage, **scales)
    return qnn.from_encoding(codes_for(jaxq.qint4, (2, 4)).astype(np.int8), encoding)


def version_1_tree():
    """What version_1.safetensors holds. That file stands for users' files, so it is never written again."""
    blocked = tensor(jaxq.qint4, (5, 2), [[1, 2], [3, 4.0]], 0, axis=1, block_size={0: 3})
    return {
        "widths": [
            tensor(jaxq.QType(bits, signed=bits % 2 == 0), (3, 3)) for bits in (2, 3, 4, 5, 6, 7, 8, 11, 16, 32)
        ],
        "narrow": tensor(jaxq.QType(4, narrow=True), ()),
        "channels": tensor(jaxq.quint8, (2, 3), [0.5, 0.25], [3, 200], axis=0),
        "blocks": blocked,
        "expansions": (expansion(4, 8), expansion(12, 16)),
        "packed": [jaxq.pack(q) for q in (blocked, tensor(jaxq.qint2, (3, 3)), expansion(4, 8))],
        "grids": [
            jaxq.QParams(0.5, 2.25, jaxq.quint4),
            jaxq.QParams([[1.0, 2.0]], axis=0, block_size={1: 4}),
            blocked.qparams,
            expansion(4, 8).qparams,
        ],
        "arrays": [
            jnp.asarray(np.array([1.5, -2], jnp.bfloat16)),
            jnp.asarray(np.array([True, False])),
            jnp.asarray(np.array([0.5], jnp.float8_e4m3fn)),
            jnp.asarray(np.zeros((0, 3), np.float16)),
            jnp.asarray(0.25),
            np.array(2**40),
            np.array([1 + 2j]),
        ],
        "key": jax.random.wrap_key_data(jnp.asarray(np.array([1, 2], np.uint32)), impl="threefry2x32"),
        "plain": [{"a/b.ü": None, "": ()}, {3: True}, {("x", 1): 2**70}, "é", -np.inf, 1j],
        "object": Pair(jnp.asarray(np.int8(-3)), jax.nn.relu),
    }


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted)):
        assert type(a) is type(b)
        if not hasattr(b, "dtype"):
            assert repr(a) == repr(b)
            continue
        assert (a.dtype, a.shape, getattr(a, "weak_type", 0)) == (b.dtype, b.shape, getattr(b, "weak_type", 0))
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "modèle.safetensors"


@pytest.fixture(scope="module")
def tree():
    return version_1_tree()


def round_trip(path, tree, like=None):
    jaxq.save(path, tree)
    loaded = jaxq.load(path, like)
    assert_same(loaded, tree)
    return loaded


def parts(path):
    with safetensors.safe_open(path, "numpy") as file:
        manifest = json.loads(file.metadata()["jaxq"].split(" ", 2)[2])
        return manifest, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def write(path, manifest, tensors, version=1):
    """A file as another program would write it from the docs."""
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    safetensors.numpy.save_file(tensors, path, {"jaxq": f"{version} {zlib.crc32(text.encode()):08x} {text}"})


def test_the_version_1_file_still_loads(tree):
    loaded = jaxq.load(VERSION_1, like=tree)
    # The file keeps the packing of its day, which need not be the one that `pack` chooses now.
    for found, wanted in zip(loaded["packed"], tree["packed"], strict=True):
        assert "packed" in repr(found)
        assert_same(jaxq.unpack(found), jaxq.unpack(wanted))
    assert_same(loaded | {"packed": None}, tree | {"packed": None})


def test_every_kind_round_trips_to_the_same_bytes(path, tree):
    loaded, first = round_trip(path, tree, like=tree), path.read_bytes()
    jaxq.save(path, loaded)
    assert path.read_bytes() == first


@pytest.mark.parametrize("bits", range(2, 8))
def test_codes_are_a_run_of_bits_at_their_true_size(path, bits):
    dtype = jaxq.QType(bits)
    jaxq.save(path, {"w": tensor(dtype, (3, 3))})
    number = sum(int(code) % 2**bits << bits * i for i, code in enumerate(codes_for(dtype, (3, 3)).flat))
    assert parts(path)[1]["w.int_repr"].tobytes() == number.to_bytes(-(-9 * bits // 8), "little")


def test_every_packed_layout_comes_back_from_the_same_bytes(path, monkeypatch):
    monkeypatch.setattr(file_reader, "CHUNK_CODES", 1)  # so that these small tensors take several steps
    even, odd = jaxq.pack(tensor(jaxq.qint2, (16, 3))), jaxq.pack(tensor(jaxq.QType(3, signed=False), (9, 3)))
    for q in even, even.T, odd, jaxq.batched(odd):
        jaxq.save(path, jaxq.unpack(q))
        unpacked = parts(path)[1]["int_repr"]
        round_trip(path, q)
        np.testing.assert_array_equal(parts(path)[1]["int_repr"], unpacked)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_packed_tensors_without_axes_or_values(path, shape):
    round_trip(path, jaxq.pack(tensor(jaxq.qint4, shape)))


@st.composite
def tensors(draw):
    dtype = jaxq.QType(draw(st.integers(2, 16)), draw(st.booleans()), draw(st.booleans()))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    codes = np.random.default_rng(draw(st.integers(0, 9))).integers(dtype.qmin, dtype.qmax + 1, shape)
    return jaxq.QTensor(codes, draw(st.floats(2.0**-60, 2.0**30)), draw(st.integers(dtype.qmin, dtype.qmax)), dtype)


NAMES = st.sampled_from(["a", "a.a", "a/a", "0", "a#1", "tree", "__metadata__", "\ud800", "権重", ""]) | st.text(
    max_size=3
)
ARRAYS = st.sampled_from([np.ones((), bool), np.arange(6.0).reshape(2, 3).T, np.arange(9, dtype=np.int16)[::-2]])
TREES = st.recursive(
    tensors() | ARRAYS | st.none() | st.booleans() | st.integers() | st.floats() | NAMES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(NAMES, inner),
    max_leaves=8,
)


@settings(max_examples=25)
@given(tree=TREES)
@pytest.mark.slow
def test_any_nested_tree_round_trips(path, tree):
    round_trip(path, tree)
    assert_same(jaxq.load(path, like=tree), tree)


def test_keys_keep_their_order_and_cannot_collide(path):
    one, two, three = (np.array(n) for n in (1, 2, 3))
    loaded = round_trip(path, {"z": one, "a.b": two, "a": {"b": three}, "__metadata__": one})
    assert list(loaded) == ["z", "a.b", "a", "__metadata__"]


def test_unusual_arrays(path):
    keys = jax.random.split(jax.random.key(1, impl="rbg"), 3)
    round_trip(path, [keys, jax.random.PRNGKey(0), jnp.full((2, 2), 3), jnp.asarray(np.array([-8, 7], jnp.int4))])
    jaxq.save(path, [np.array([1, 2], ">i4"), np.float32(0.1)])
    assert_same(jaxq.load(path), [np.array([1, 2], np.int32), np.array(0.1, np.float32)])
    with jax.enable_x64():
        jaxq.save(path, jnp.asarray(np.array([0.1])))
    assert_same(jaxq.load(path), np.array([0.1]))


def test_qparams_in_training_are_kept_as_they_are(path):
    stepped_out = jax.tree.map(lambda leaf: -leaf, jaxq.QParams(0.03, 2.5, jaxq.quint8))
    round_trip(path, stepped_out)


def test_sharded_tensors_are_gathered(path):
    q = tensor(jaxq.qint8, (4, 2), [1.0, 2.0, 3.0, 4.0], [0, 1, 2, 3], axis=0)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    round_trip(path, jax.device_put(q, jax.NamedSharding(mesh, jax.P("x"))))


def test_a_loaded_tensor_can_be_donated(path):
    q = round_trip(path, tensor(jaxq.qint8, (3, 3)))
    wanted = np.maximum(codes_for(jaxq.qint8, (3, 3)), 1)
    np.testing.assert_array_equal(jax.jit(jaxq.relu, donate_argnums=0)(q).int_repr, wanted)


def test_flax_nnx_state_loads_like_its_shapes(path, tree):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX
    state = nnx.State({"layers": {0: {"kernel": nnx.Param(tree["packed"][2])}}, "rng": nnx.RngKey(tree["key"])})
    round_trip(path, state, like=jax.eval_shape(lambda: state))
    with pytest.raises(ValueError, match=r"State was saved. Pass like="):
        jaxq.load(path)


def test_an_equinox_module_takes_its_functions_from_like(path, tree):
    eqx = pytest.importorskip("equinox")

    class Layer(eqx.Module):
        weight: jaxq.QTensor
        bias: jax.Array | None
        activation: object
        precision: object
        rate: float

    layer = Layer(tree["packed"][0], None, jax.nn.gelu, np.dtype("float32"), 0.1)
    like = dataclasses.replace(eqx.filter_eval_shape(lambda: layer), rate=0.5)
    jaxq.save(path, layer)
    assert eqx.tree_equal(jaxq.load(path, like), layer)


def test_python_numbers_and_scalar_arrays_stand_for_each_other(path):
    round_trip(path, Pair(jnp.asarray(np.int32(7)), 3), like=Pair(0, jax.ShapeDtypeStruct((), np.int32)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": 1}, r"only like has \['extra'\]"),
        ({"object": Pair(np.zeros(2, np.int8), len)}, r"\['object'\]\['first'\].*int8\[\].*int8\[2\]"),
        ({"object": Pair(np.float32(0), len)}, r"int8\[\].*float32\[\]"),
        ({"object": Pair(np.int8(0), np.zeros(1))}, "not an array"),
        ({"object": None}, "has a Pair"),
        ({"narrow": np.zeros(())}, "QTensor of qint4_narrow"),
        ({"key": np.zeros((), np.uint32)}, "key<fry>"),
        ({"widths": []}, r"only the file has \[0, 1"),
    ],
)
def test_a_like_that_does_not_match_is_refused(tree, change, message):
    with pytest.raises(ValueError, match=f"version_1.safetensors.*{message}"):
        jaxq.load(VERSION_1, tree | change)


def test_what_cannot_be_saved_is_refused_by_its_place(path, tree):
    @dataclasses.dataclass(slots=True)
    class Unregistered:
        weight: np.ndarray

    q = tree["channels"]
    jaxq.save(path, "earlier")
    for value, message in [
        ({1, 2}, "cannot save a set"),
        (Pair(Unregistered(np.ones(1)), 0), "cannot save a Unregistered"),
        (Pair(Unregistered([Unregistered(q)]), 0), "cannot save a Unregistered"),
        (Pair(collections.UserDict(w=collections.deque([q])), 0), "cannot save a UserDict"),
        (functools.partial(jnp.dot, np.ones(1)), "cannot save a partial"),
        (Pair(jax.ShapeDtypeStruct((), np.int8), 0), "cannot save a ShapeDtypeStruct"),
        (np.array(["text"]), "no arrays of type"),
        ({1.5: 0}, "the key 1.5"),
        (jax.eval_shape(lambda: q), "in place of an array"),
        (jax.tree.map(lambda _: None, q), "in place of an array"),
        (jax.tree.map(lambda x: np.asarray(x).astype(np.float64) if x.dtype == np.float32 else x, q), "float32 scale"),
        (jax.tree.map(np.zeros_like, q), "scale must lie between"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"modèle.*tree\['w'\].*{message}"):
            jaxq.save(path, {"w": value})
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda q: jaxq.save(path, q), q)
    with pytest.raises(TypeError, match="path comes first"):
        jaxq.save(q, path)
    assert jaxq.load(path) == "earlier"


def test_functions_come_from_like(path):
    functions = [jax.nn.relu, jax.nn.silu, jnp.tanh, np.tanh, functools.partial(jnp.add, 1)]
    for function in functions:
        function(jnp.ones(2))  # fills its caches
    jaxq.save(path, Pair(functions, jnp.float32))
    assert jaxq.load(path, Pair(functions, jnp.float32)) == Pair(functions, jnp.float32)


def test_a_failed_write_leaves_the_earlier_file_and_no_draft(tmp_path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    jaxq.save(tmp_path / "model", "earlier")
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"model.*No space left"):
        jaxq.save(tmp_path / "model", "later")
    assert (jaxq.load(tmp_path / "model"), os.listdir(tmp_path)) == ("earlier", ["model"])


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
@pytest.mark.slow
def test_a_save_killed_while_writing_leaves_the_earlier_file(tmp_path):
    jaxq.save(tmp_path / "model", "earlier")
    # The kernel kills the process when it writes past the limit.
    program = (
        "import resource, signal, sys, numpy, jaxq; signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999));"
        "jaxq.save(sys.argv[1], numpy.ones(9999))"
    )
    run = subprocess.run([sys.executable, "-c", program, tmp_path / "model"], cwd=Path(jaxq.__file__).parent.parent)
    assert (run.returncode, jaxq.load(tmp_path / "model")) == (-signal.SIGXFSZ, "earlier")


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_treats_links_and_permissions_as_open_does(tmp_path):
    model, link, plain = (tmp_path / name for name in ("model", "link", "plain"))
    plain.touch()
    jaxq.save(model, 1)
    assert model.stat().st_mode == plain.stat().st_mode
    model.chmod(0o640)
    link.symlink_to(model)
    jaxq.save(link, 2)
    assert (link.is_symlink(), jaxq.load(model), model.stat().st_mode & 0o777) == (True, 2, 0o640)
    with pytest.raises(ValueError, match="is a folder"):
        jaxq.save(tmp_path, 1)
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        jaxq.save(tmp_path / "missing" / "model", 1)


def test_foreign_and_newer_files_are_named(path):
    for content in b"", b"PK\x03\x04 a zip archive", b"version https://git-lfs", b"\xff" * 8 + b"{}":
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"modèle.*not a safetensors file"):
            jaxq.load(path)
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(ValueError, match=r"jaxq.save did not write it"):
        jaxq.load(path)
    write(path, "anything", {}, version=4)
    with pytest.raises(ValueError, match=r"modèle.*format version 4.*reads up to 3. Upgrade"):
        jaxq.load(path)
    write(path, "[" * 10**5, {})
    with pytest.raises(ValueError, match="nested too deeply"):
        jaxq.load(path)


@settings(max_examples=40)
@given(length=st.integers(0, VERSION_1.stat().st_size - 1))
def test_a_truncated_file_is_refused(path, tree, length):
    path.write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"modèle.*truncated"):
        jaxq.load(path, tree)


def test_a_flipped_bit_anywhere_is_refused(path, tree):
    small = {"w": tree["expansions"][0], "b": tree["arrays"][0]}
    jaxq.save(path, small)
    clean = path.read_bytes()
    for at in range(len(clean)):
        path.write_bytes(clean[:at] + bytes([clean[at] ^ 1 << at % 8]) + clean[at + 1 :])
        with pytest.raises(ValueError, match="modèle"):
            jaxq.load(path)


def places(node):
    for key, child in enumerate(node) if isinstance(node, list) else node.items():
        yield node, key
        if isinstance(child, list | dict):
            yield from places(child)


def test_any_edit_of_the_manifest_gives_an_error_or_a_usable_tensor(path, tree):
    jaxq.save(path, {"w": tree["expansions"][0]})
    manifest, tensors = parts(path)
    refused = 0
    for node, key in list(places(manifest)):
        original = node[key]
        for node[key] in None, -1, 0, 3, 10**18, 1.5, "w.scale", [], [[-3, 2]], {}:
            write(path, manifest, tensors)
            try:
                loaded = jaxq.load(path)
            except ValueError as error:
                assert "modèle" in str(error)
                refused += 1
            else:
                (q,) = loaded.values()
                assert repr(q).startswith("QTensor(qint4[2, 4]")
        node[key] = original
    assert refused > 400


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("multiplier", [[0, 1], [1, 1]], "between 1 and 16, got 0"),
        ("multiplier", [[17, 1], [1, 1]], "between 1 and 16, got 17"),
        ("multiplier", [[1, 1, 1], [1, 1, 1]], r"shape \(2, 3\) do not fit"),
        ("zero_point", [[1]], "must be symmetric"),
        ("zero_point", [[8]], "zero_point must lie between"),
        ("scale", [[np.nan], [1]], "scale must lie between"),
        ("multiplier_bits", 13, "at most 16 bits"),
        ("type", {"bits": 4, "signed": False, "narrow": False}, "needs signed codes"),
        ("type", {"bits": 4, "signed": True, "narrow": True}, "int_repr must lie between -7"),
        ("packed", {"axis": -3}, "cannot be packed"),
    ],
)
def test_inconsistent_tensors_are_refused(path, tree, name, values, message):
    jaxq.save(path, tree["expansions"][0])
    manifest, tensors = parts(path)
    if name in tensors:
        array = tensors[name] = np.array(values, tensors[name].dtype)
        values = manifest[name] | {"shape": array.shape, "crc32": zlib.crc32(array.tobytes())}
    write(path, manifest | {name: values}, tensors)
    with pytest.raises(ValueError, match=f"modèle.*{message}"):
        jaxq.load(path)


def test_a_fault_anywhere_is_found_before_any_tensor_is_read(path, tree):
    jaxq.save(path, [np.zeros(2**23, np.uint8), tree["blocks"]])
    manifest, tensors = parts(path)
    manifest["items"][1] |= {"shape": [5 * 10**12, 2], "blocks": [[-2, 3 * 10**12]]}
    write(path, manifest, tensors)
    tracemalloc.start()
    with pytest.raises(ValueError, match="cannot be the codes"):
        jaxq.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_orbax_keeps_qtensors(tmp_path, tree):
    ocp = pytest.importorskip("orbax.checkpoint")
    tensors = {"channels": tree["channels"], "packed": tree["packed"], "grid": tree["grids"][0]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", tensors)
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tensors)
        assert_same(checkpointer.restore(tmp_path / "checkpoint", target), tensors)
