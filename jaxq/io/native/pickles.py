"""Keeps pickles from earlier releases loadable. A pickle names the module of each class, and these have moved.

A pickle that holds a `qstate` or a `qmodel` loads only if every other object in it loads too.
"""

import sys
import types

from jaxq.collect import batches
from jaxq.io.aimet import encoding
from jaxq.io.qnn import encodings
from jaxq.methods.report import table
from jaxq.planning import reasons, recipe

_MOVED = {
    "jaxq.formats.aimet_encoding": encoding,
    "jaxq.formats.qnn": encodings,
    "jaxq.model.batches": batches,
    "jaxq.model.reasons": reasons,
    "jaxq.model.recipe": recipe,
    "jaxq.model.report": table,
}
_PACKAGES = {name: types.ModuleType(name) for name in ("jaxq.formats", "jaxq.model")}
sys.modules.update(_PACKAGES | _MOVED)
