"""Whether the `qstate` and the `qmodel` that are made for the example also serve another call."""

from collections.abc import Collection

from jaxq.calibrate.spec import Spec
from jaxq.planning.program import Program


def check_agrees_with_example(program: Program, example: Program, quantized: Collection[str]) -> None:
    """Raises if the example's stored model cannot serve `program`. `quantized` has the paths that are held as codes."""
    _check_reads(program, example)
    _check_integer_ops(program, example)
    _check_sites(program, example, quantized)
    _check_uses(program, example)


def _check_reads(program: Program, example: Program) -> None:
    """Refuses new uses of a transformed weight or a separate layer, which are stored for the example's uses alone."""
    wrong = []
    if transformed := {site.view.path for site in example.sites if site.transforms}:
        read = {value for node in program.graph.nodes for value in node.reads()}.union(program.graph.outputs)
        wrong += [path for path in transformed - program.only_multiplied if program.parameters.get(path) in read]
        wrong += [site.view.path for site in program.sites if site.view.path in transformed and not site.input_name]
    if wrong := wrong + list(program.separate_layers.keys() - example.separate_layers.keys()):
        raise ValueError(
            f"This call reads {wrong[0]!r} in a way that the example given to prepare did not, and it is stored "
            "for that example's use. Prepare with an example that has every use, or a plan for this call."
        )


def _check_integer_ops(program: Program, example: Program) -> None:
    wiring = [each.flow.wiring() for each in (program, example)]
    grids = [{grid.name: grid.signature() for grid in each.flow.distinct_grids()} for each in (program, example)]
    for found, planned in wiring, grids:
        if differing := [name for name in found | planned if found.get(name) != planned.get(name)]:
            raise ValueError(
                f"This call differs at {differing[0]!r} from the example given to prepare, but a full-integer "
                "plan fixes its ops and what is folded into them. Use the example's flags and Python numbers, or "
                "prepare a plan for this call. A qstate from training with batch norm fits the plan for evaluation."
            )


def _check_sites(program: Program, example: Program, quantized: Collection[str]) -> None:
    for site in program.sites:
        grid, planned = (each.calibrated_grids.get(site.name) for each in (program, example))
        if site.view.path not in quantized or (grid and not (planned and grid.signature() == planned.signature())):
            raise ValueError(
                f"This call reaches the site {site.name!r} in a way that the example given to prepare did not. "
                "Prepare with an example that uses every layer, or add a rule that leaves this site in float."
            )


def _check_uses(program: Program, example: Program) -> None:
    """Refuses a call that lacks one of a weight's sites. They are named in order, so the next would get its grid."""
    expected = {*(site.name for site in program.sites), *(entry.site for entry in example.in_float)}
    lost = {candidate.path for candidate in program.candidates if candidate.name not in expected}
    planned_uses = _activations_by_weight(example)
    for path, found in _activations_by_weight(program).items():
        planned = planned_uses.get(path, [])
        if path in lost and planned:
            raise ValueError(
                f"This call would leave a product with {path!r} in float, which the example given to prepare did "
                "not. Prepare with a batch of more than one, or add a rule that leaves this weight in float."
            )
        alike = len({*found, *planned}) == 1 and all(spec is None or spec.dynamic for spec in found)
        if found != planned and not alike:
            raise ValueError(
                f"This call has {len(found)} of the sites of {path!r}, where the example given to prepare had "
                f"{len(planned)}, so their grids cannot be told apart. Prepare and calibrate a plan for this "
                "call, or add a rule that makes their activations dynamic."
            )


def _activations_by_weight(program: Program) -> dict[str, list[Spec | None]]:
    found: dict[str, list[Spec | None]] = {candidate.path: [] for candidate in program.candidates}
    for site in program.sites:
        found[site.view.path].append(site.activations)
    return found
