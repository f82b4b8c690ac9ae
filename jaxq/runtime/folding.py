"""The batch norms and the transforms of a model, ready to be folded into its weights."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxq.core.qparams import QParams
from jaxq.core.transforms import TRANSFORMS
from jaxq.graph.trees import Partitioned
from jaxq.planning.integer.ops import FoldLayout, bias_key
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.sites import transforms_of_sites
from jaxq.runtime import following
from jaxq.runtime.batch_norms import FoldVectors, fold_vectors, integer_bias, scale_for_biases
from jaxq.runtime.qstate import UNFOLDED, Entry, folded_entry
from jaxq.runtime.transform_vectors import SiteVectors, vectors_of
from jaxq.runtime.weight_maps import ChannelVectors, WeightMap, WeightTransform


@dataclasses.dataclass
class Folding:
    """The factors, biases and transform vectors for one `params` and one `qstate`. With none, it changes nothing."""

    model: PreparedModel
    folds: FoldVectors
    transforms: Mapping[str, SiteVectors]  # The keys are the sites' `input_name`.

    @classmethod
    def of(cls, model: PreparedModel, params: Partitioned, qstate: Mapping[str, Any]) -> "Folding":
        """Computes the vectors for the model's example. Of `qstate`, only the transforms' entries are read."""
        return cls(model, model.bound(_folds_of_example)(params) if model.folds else {}, vectors_of(model, qstate))

    @functools.cached_property
    def _layouts(self) -> dict[str, dict[str, FoldLayout]]:
        """The layouts of the folds, by the weight's path and then by site."""
        found: dict[str, dict[str, FoldLayout]] = collections.defaultdict(dict)
        for name, layout in self.model.folds.items():
            found[layout.view.path][name] = layout
        return found

    def weight_map(self, path: str) -> WeightMap:
        folded = [(layout, self.folds[name][0]) for name, layout in self._layouts[path].items() if layout.scales]
        sites, transforms = self.model.transformed.get(path, []), []
        for name in transforms_of_sites(sites):
            own = [(site.layout, self.transforms[site.name][name]) for site in sites if name in site.transforms]
            for_input = ChannelVectors.of((layout, vectors.for_input) for layout, vectors in own)
            for_weight = ChannelVectors.of((layout, vectors.for_weight) for layout, vectors in own)
            axis = own[0][0].stored_axis if TRANSFORMS[name].mixes_inputs else None
            transforms.append(WeightTransform(for_input, for_weight, name, axis))
        return WeightMap(ChannelVectors.of(folded), transforms)

    def entry(self, path: str, entry: Entry, activations: Mapping[str, QParams]) -> Entry:
        """A weight's entry of `qstate`, after folding, with the least scale on which its biases fit in int32."""
        entry = following.with_follows_key(entry, self.model.weights[path].spec)
        if UNFOLDED in entry and (factors := self.weight_map(path).folded).layouts:
            entry = folded_entry(entry, factors, shape=self.model.avals[path].shape, weight=self.model.weights[path])
        if not (sites := {name: layout for name, layout in self._layouts[path].items() if layout.input_grid}):
            return entry
        needs = [(self.folds[name][1], activations[str(layout.input_grid)].scale) for name, layout in sites.items()]
        layouts, shape = tuple(layout.unnamed() for layout in sites.values()), self.model.avals[path].shape
        least = scale_for_biases(needs, layouts=layouts, shape=shape, weight=self.model.weights[path])
        return {**entry, "least_scale": least}

    def biases(self, weights: Mapping[str, Any], activations: Mapping[str, QParams]) -> dict[str, Any]:
        """Returns the folded biases under their keys in `qmodel`."""
        found: dict[str, Any] = {}
        for name, layout in self.model.folds.items():
            bias, path = self.folds[name][1], layout.view.path
            if layout.input_grid:
                scale, shape = activations[layout.input_grid].scale, self.model.avals[path].shape
                found[bias_key(name)] = integer_bias(bias, scale, weights[path], layout=layout.unnamed(), shape=shape)
            elif layout.shifts:
                found[bias_key(name)] = bias
        return found


def _folds_of_example(model: PreparedModel, params: Partitioned) -> FoldVectors:
    return fold_vectors(model.trace(params, model.example.call), params)
