"""Accuracy and speed of the two example models: python -m benchmarks.models [--timing] [fashion_mnist] [distilgpt2]"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import optax

import jaxq
from benchmarks.timing import jitted, print_header, print_row, race, sections
from examples import fashion_mnist


def over_float(contenders: dict) -> str:
    times = race(contenders, turns=15)
    return f"{times['jaxq'] / times['float']:.2f} ({times['jaxq'] * 1e3:.2f} ms over {times['float'] * 1e3:.2f} ms)"


def fashion_mnist_rows(options: argparse.Namespace) -> None:
    example, seed = fashion_mnist, options.seed
    training, test = example.load(options.data, "train"), example.load(options.data, "t10k")
    variables = example.init(seed) if options.timing else example.train_float(training, seed)
    if not options.timing:
        print_row("float", f"{example.accuracy(partial(jax.jit(example.classify), variables), test):.2%}")
        for bits in options.bits:
            plan, qstate = example.calibrated(example.classify, variables, training[0], bits)
            qmodel = plan.convert(variables, qstate)
            print_row(f"{bits}-bit weights, calibrated", f"{example.accuracy(partial(plan.infer, qmodel), test):.2%}")
            if bits < 8:
                plan, qmodel = example.train_quantized(training, bits, seed)
                print_row("trained from scratch", f"{example.accuracy(partial(plan.infer, qmodel), test):.2%}")
            with tempfile.TemporaryDirectory() as folder:
                jaxq.onnx.save(path := Path(folder, "model.onnx"), plan, qmodel, test[0][:1])
                print_row("the same in ONNX Runtime", f"{example.accuracy(example.in_onnx_runtime(path), test):.2%}")

    images, labels = (x[: example.BATCH] for x in training)
    optimizer = optax.adam(5e-4)

    def step(forward, qstate):
        trained, statistics = (variables["params"], qstate), {"batch_stats": variables["batch_stats"]}
        state = trained, statistics, optimizer.init(trained)
        return jitted(example.make_step(forward, optimizer), *state, images, labels)

    plan, qstate = example.calibrated(example.in_training, variables, training[0], 4)
    steps = {"float": step(example.in_float, None), "jaxq": step(plan.apply, qstate)}
    print_row("4-bit training step over float's", over_float(steps))
    plan, qstate = example.calibrated(example.classify, variables, training[0], 8)
    qmodel = plan.convert(variables, qstate)
    forwards = {"float": jitted(example.classify, variables, images), "jaxq": jitted(plan.infer, qmodel, images)}
    print_row("converted int8 inference time over float's", over_float(forwards))


def distilgpt2_rows(options: argparse.Namespace) -> None:
    from examples import distilgpt2 as example  # needs the Hugging Face packages

    (batches, test), params = example.load_texts(options.texts or example.DEBIAN_FOLDER), example.load_params()
    plan = jaxq.prepare(example.gpt2, params, test[0], recipe=example.RECIPE)
    qstate = plan.calibrate(params)
    qmodel = plan.convert(params, qstate)
    if not options.timing:
        print_row("float perplexity", f"{example.perplexity(example.gpt2, params, test):.2f}")
        print_row("int4, blocks of 128, nearest rounding", f"{example.perplexity(plan.infer, qmodel, test):.2f}")
        start = time.perf_counter()
        qmodel = jax.block_until_ready(plan.convert(plan.gptq(params, qstate, batches), qstate))
        seconds = time.perf_counter() - start
        print_row("the same with GPTQ", f"{example.perplexity(plan.infer, qmodel, test):.2f}")
        print_row(f"GPTQ of all {len(plan.sites)} matrices, compilation included", f"{seconds:.0f} s")
    token = test[0][:, :1]
    forwards = {"float": jitted(example.gpt2, params, token), "jaxq": jitted(plan.infer, qmodel, token)}
    print_row("one-token time over float's", over_float(forwards))


def main() -> None:
    tables = {"fashion_mnist": fashion_mnist_rows, "distilgpt2": distilgpt2_rows}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=f"any of {', '.join(tables)}; both by default")
    parser.add_argument("--timing", action="store_true", help="only the time ratios, with no training or GPTQ")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="Fashion-MNIST's folder")
    parser.add_argument("--texts", type=Path, help="the folder of the licence texts")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 2], help="of Fashion-MNIST's weights")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in sections(parser, options.models, tables, "model"):
        print_header("", "jaxq")
        tables[name](options)


if __name__ == "__main__":
    main()
