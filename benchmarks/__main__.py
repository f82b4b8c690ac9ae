"""Time jaxq beside its peers, on whichever device JAX finds."""

import argparse
import platform

import jax

from benchmarks import (
    decode,
    elementwise,
    experts,
    float_types,
    layers,
    one_token,
    overhead,
    peers,
    plans,
    products,
    sweep,
)

MODULES = decode, one_token, products, sweep, float_types, experts, elementwise, layers, overhead, plans
TABLES = {module.__name__.split(".")[1]: module for module in MODULES}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(TABLES)}; all by default")
names = parser.parse_args().tables or list(TABLES)
if unknown := set(names) - set(TABLES):
    parser.error(f"no table {', '.join(unknown)}; choose from {', '.join(TABLES)}")

print(f"{jax.devices()[0].device_kind} ({platform.machine()}), JAX {jax.__version__}, {peers.versions()}")
print("A peer's column with no unit is its time over jaxq's: above 1, jaxq is faster.")
for name in names:
    print(f"\n## {name}\n")
    TABLES[name].run()
