"""Each loop of a graph, from its nodes to a kernel's call."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic.halves import SizedHalves
from torch_kband.backend.dynamic.recordings import Recordings
from torch_kband.backend.dynamic.staged import Staged
from torch_kband.backend.examples import real_values
from torch_kband.backend.grad_modes import UNEXPLAINED, GradModes, is_ever_written, refusal
from torch_kband.backend.ledger import Ledger
from torch_kband.backend.loops.carve import Core, cores
from torch_kband.backend.loops.choice import choose
from torch_kband.backend.loops.emit import Emitter
from torch_kband.backend.loops.lengths import fix_lengths
from torch_kband.backend.loops.maps import without_maps
from torch_kband.backend.loops.opened import Opened
from torch_kband.backend.loops.parts import Dataflow
from torch_kband.backend.loops.programs import Blocks, Programs, arguments_of, operands_of, with_neighbours
from torch_kband.backend.loops.repeats import MIN_STEPS
from torch_kband.backend.loops.sites import Site, find_sites
from torch_kband.backend.loops.span import Span, span_of
from torch_kband.backend.operations import read_nodes
from torch_kband.backend.pairs import LONG, StaticHalves, eager_operator_of, operator_of
from torch_kband.backend.regions import Candidate
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import is_cached
from torch_kband.backend.shares import Share, estimated_share
from torch_kband.region.activity import gradient_of, sources_of
from torch_kband.region.graph import Gradient, Loop, Region
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable
from torch_kband.warning import KbandWarning

Values = Callable[[], list[torch.Tensor] | None]
Found = tuple[Span, Region, list[int]]  # with the span's program, and its inputs that need gradients


class LoopStage:
    advised = False  # in this process

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.job, self.programs = ledger, ledger.job, Programs()
        self._reported: set[Node] = set()  # the nodes of the loops that stay, and the calls that stand for others
        self._sites: list[Site] = []
        self._opened: list[Opened] = []
        self._choices: dict[Any, int] = {}
        self._twins: dict[Any, Kept | None] = {}

    def replace(self) -> None:
        self._sites = find_sites(self.job.module.graph)
        if fix_lengths(self.job.module.graph, self._sites, self.job.arguments):
            self._sites = find_sites(self.job.module.graph)
        stops = {node for site in self._sites for node in site.nodes}
        for site in self._sites:
            reports, graph = len(self.ledger.reports), site.nodes[0].graph
            try:
                self.ledger.check_device(site.device)
                site.check()
                if site.body and site.body.recordings:
                    self._replace_freed(site, site.body.recordings)
                else:
                    self._replace(site, stops)
            except Exception as error:
                if len(self.ledger.reports) == reports:
                    self.ledger.reports.append(RegionReport(site.line))
                reason = Kept(Cause.NOT_LIFTED, str(error)) if isinstance(error, Untraceable) else error
                for report in self.ledger.reports[reports:]:
                    self.ledger.keep(report, reason)
            if site.body and site.body.is_marked and not dynamo.is_erased(site.nodes[0]):
                for report in self.ledger.reports[reports:]:
                    _say_eager(report)
            self._reported.update(site.nodes)
            if graph is not self.job.module.graph and graph.owning_module:
                graph.owning_module.recompile()

    def explains(self, candidate: Candidate) -> bool:
        """Whether it is refused for being part of a loop, which has its own line in the report."""
        return bool(candidate.culprit) and any(
            x and x.call in self._reported for x in (candidate.seed, candidate.culprit)
        )

    def close_bodies(self) -> None:
        """Those in which no region was replaced become one node again."""
        for opened in reversed(self._opened):
            opened.close()

    def _replace(self, site: Site, stops: set[Node]) -> None:
        blocks = dynamo.autocasts_of(site.nodes[0].graph, site.around)
        modes = GradModes(self.job.module.graph)
        if site.nodes[0] not in modes.off:
            stops = stops | modes.off
        try:
            span, program, active = (self._with_body if site.body else self._unrolled)(site, stops, blocks, modes)
        except Untraceable:
            if self._replace_launches(site, blocks):
                return
            raise
        flow = Dataflow(without_maps(program, site.device))
        if site.has_gradients and not active and not any(map(is_ever_written, filter(dynamo.is_tensor, span.nodes))):
            raise refusal(UNEXPLAINED, site.nodes[0])
        calling, eager = self._resolve(site, span, flow, active)
        is_replaced = len(calling) > eager
        # A marked function is a node only to spare Dynamo a long loop. Without one, Inductor is to see it all.
        is_plain = bool(site.body and site.body.is_marked) and not eager
        if not (is_replaced or is_plain) and (program.loops or not site.body):
            return
        self._verify(site)
        is_cast = bool(blocks[span.nodes[-1]]) or torch.is_autocast_enabled(site.device.type)
        emitter = Emitter(span, site.device, is_cast, dynamo.trace_to(site.line), bool(active))
        emitter.emit(flow, calling)
        self._reported.update(node for node in emitter.added if any(node.target is x for _, x in calling))
        if is_replaced or is_plain:
            emitter.take_over()
            emitter.erase_span()
        else:
            self._opened.append(Opened.of(site.nodes[0], emitter))
            emitter.take_over()
        if not site.body and any(loop.length >= LONG for loop in program.loops):
            _advise(site)

    def _replace_freed(self, site: Site, recordings: Recordings) -> None:
        [node], device = site.nodes, site.device
        staged = Staged(recordings, device)
        flow, sources = staged.typical, sources_of(staged.typical.region, recordings.flow[1])
        inputs = cache(lambda: self._real(operands_of(node), node, {node}, device) if staged.is_regular else None)
        for position, loop in ((x, loop) for x in flow.live if (loop := flow.region.steps[x].loop)):
            options = cores(flow, position, staged.taken)
            with self.ledger.attempt(site.line) as attempt:
                self._check_worth(loop, options[-1].region, device)
                self._verify(site)
                outline = staged.outline(core := self._choose(options, device))
                real = partial(_core_inputs, inputs, staged.flow_at(staged.traced), core, device)
                halves = SizedHalves(self.ledger, device, outline, real, partial(self._share, site, outline.traced))
                gradient = gradient_of(outline.traced, [n for n, ref in enumerate(core.inputs) if sources[ref.number]])
                staged.add(core, halves, operator_of(halves, attempt, outline.traced, gradient, True), gradient)
        if staged.taken:
            node.target = recordings.operator(staged.content, staged)

    def _replace_launches(self, site: Site, blocks: Blocks) -> bool:
        """Whether it is a custom op that launches Triton kernels, which then has its line in the report."""
        if not (site.body and site.body.reads):
            return False
        from torch_kband.backend.launches.stage import region_of, replace_op  # it imports Triton

        [node], device = site.nodes, site.device
        with dynamo.under(blocks[node]):
            region = region_of(node, site.body.reads, device)
        if region:
            real = partial(self._real, operands_of(node), node, {node}, device)
            replace_op(node, region, device, site.line, self.ledger, real, partial(self._share, site, region))
        return region is not None

    def _unrolled(self, site: Site, stops: set[Node], blocks: Blocks, modes: GradModes) -> Found:
        span = span_of(site.nodes, site.device, stops)
        active = modes.active(span.inputs, span.nodes)
        program = self.programs.of_unrolled(span, blocks, bool(active))
        if not program.loops:
            raise Kept(Cause.NOT_LIFTED, "its steps are not all alike, or nothing uses what they compute")
        return span, program, active

    def _with_body(self, site: Site, stops: set[Node], blocks: Blocks, modes: GradModes) -> Found:
        assert site.body is not None
        [node] = site.nodes
        trains = bool(modes.active(operands_of(node), [node]))
        if trains and site.body.reads:
            raise Kept(Cause.NEEDS_GRADIENTS, "a custom op keeps the autograd formula that it was registered with")
        program = self.programs.of_body(node, site.body, blocks, trains)
        if program.loops:
            span = span_of(site.nodes, site.device, stops)
            try:
                return span, with_neighbours(span, node, program, blocks), modes.active(span.inputs, span.nodes)
            except Untraceable:
                pass
        span = span_of(site.nodes, site.device, stops, neighbours=False)
        return span, with_neighbours(span, node, program, blocks), modes.active(span.inputs, span.nodes)

    def _resolve(self, site: Site, span: Span, flow: Dataflow, active: list[int]) -> tuple[list[tuple[Core, Any]], int]:
        """The operator for each loop that is not to be written out, and how many of these run it eagerly."""
        calling: list[tuple[Core, Any]] = []
        device, eager = site.device, 0
        inputs = cache(partial(self._real, span.inputs, span.nodes[-1], set(span.nodes) - span.copied, device))
        sources = sources_of(flow.region, active)

        def gradient(core: Core) -> Gradient | None:
            return gradient_of(core.region, [n for n, ref in enumerate(core.inputs) if sources[ref.number]])

        for position in flow.live:
            if not (loop := flow.region.steps[position].loop):
                continue
            options = cores(flow, position, {step for core, _ in calling for step in core.taken})
            with self.ledger.attempt(site.line) as attempt:
                self._check_worth(loop, options[-1].region, device)
                self._verify(site)
                core = self._choose(options, device)
                real = partial(_core_inputs, inputs, flow, core, device)
                halves = StaticHalves(self.ledger, device, real, partial(self._share, site, core.region))
                recomputes = bool(site.body and site.body.is_marked) and loop.length >= LONG
                calling.append((core, operator_of(halves, attempt, core.region, gradient(core), recomputes)))
            # It ran eagerly inside its node, and still does if another loop of that node is replaced.
            if attempt.report.status == "kept" and site.body and loop.length >= LONG:
                calling.append((options[-1], eager_operator_of(options[-1].region, gradient(options[-1]), device)))
                eager += 1
                if site.body.is_marked:
                    _say_eager(attempt.report)
        return calling, eager

    def _check_worth(self, loop: Loop, bare: Region, device: torch.device) -> None:
        elements = loop.length * max(prod(spec.shape) for spec in loop.body.specs)
        is_small = self.ledger.is_for_gpu(device) and loop.length < LONG and elements < self.ledger.min_elements
        if loop.length < MIN_STEPS or is_small:
            raise Kept(Cause.TOO_SMALL, f"its loop has only {loop.length} steps")
        specs = (*bare.specs, *loop.body.specs)
        if odd := next((x.dtype for x in specs if x.dtype.is_complex or x.dtype == torch.float64), None):
            raise Kept(Cause.NOT_LIFTED, f"kernels do not compute in {odd}")
        if bare.has_empty_tensor or loop.body.has_empty_tensor:
            raise Kept(Cause.TOO_SMALL, "a tensor is empty")

    def _choose(self, options: list[Core], device: torch.device) -> Core:
        options = [core for core in options if core.inputs]  # a kernel's device is that of its inputs
        key = (device, *(core.region.key for core in options))
        if key not in self._choices:
            cached = partial(is_cached, device=device, settings=self.job.settings)
            self._choices[key] = options.index(choose(options, cached))
        return options[self._choices[key]]

    def _verify(self, site: Site) -> None:
        """Once for equal calls of one twin, on the values that reach the first."""
        if not (site.body and site.body.verify):
            return
        [node] = site.nodes
        key = (node.target, repr(arguments_of(node, list(map(dynamo.spec_of, operands_of(node))))))
        if key not in self._twins:
            try:
                operands = operands_of(node)  # where only their examples can be had, it draws values of its own
                values = self._real(operands, node, {node}, site.device) or list(map(dynamo.example, operands))
                with dynamo.under(dynamo.autocasts_of(node.graph, site.around)[node]), torch.no_grad():
                    site.body.verify(*arguments_of(node, values))
                self._twins[key] = None
            except Kept as kept:
                self._twins[key] = kept
        if failure := self._twins[key]:
            raise failure

    def _real(self, wanted: list[Node], last: Node, own: set[Node], device: torch.device) -> list[torch.Tensor] | None:
        module = self.job.module
        if last.graph is not module.graph:
            return None
        nodes = [node for node in module.graph.nodes if node not in own and node < last]
        return real_values(module, self.job.arguments, read_nodes(module.graph, nodes), wanted, nodes, device)

    def _share(self, site: Site, region: Region) -> Share:
        loops = {node for other in self._sites for node in other.nodes}
        others = [node for node in site.nodes[0].graph.nodes if node not in loops]
        return estimated_share(region, sum(x.line == site.line for x in self._sites), others, site.device)


def _core_inputs(inputs: Values, flow: Dataflow, core: Core, device: torch.device) -> list[torch.Tensor] | None:
    if not (values := inputs()):
        return None
    try:
        with torch.autocast(device.type, enabled=False):
            return run(flow.between(flow.inputs, core.inputs), [x.to(device) for x in values])
    except (RuntimeError, IndexError):  # out of memory, or a fault that the real call will report itself
        return None


def _say_eager(report: RegionReport) -> None:
    note = ". Inductor does not see this op: its loop runs step by step, at eager's speed"
    report.reason = report.reason and report.reason.removesuffix(note) + note


def _advise(site: Site) -> None:
    if not LoopStage.advised:
        LoopStage.advised = True
        where = RegionReport(site.line).short_line
        advice = "Decorate its function with @torch_kband.op to save the time that tracing every step takes"
        warnings.warn(f"kband: Dynamo unrolled the loop at {where}. {advice}", KbandWarning, stacklevel=2)
