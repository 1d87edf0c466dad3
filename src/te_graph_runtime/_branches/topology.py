"""A captured graph as operators that may be reordered, and the edges that must stay.

Note [Branches]
~~~~~~~~~~~~~~~
The capture is an ordinary one, on one stream, so the graph is a chain. Only its edges are changed
afterwards. The kernels, their parameters, their addresses and their random numbers all stay.

A *stretch* is a part of the chain that consists of `known_operators` and `foreign_launches`, and
that no edge enters or leaves in between. Its first and last operator keep their edges to the rest
of the graph, and all others run between those two, in any order that their memory allows::

    captured:   custom -> relu -> mm (input grad) -> mm (weight grad) -> add -> copy -> all_reduce

    rewired:    custom -> relu -+-> mm (input grad) -> add -+-> copy -> all_reduce
                                +-> mm (weight grad) -------+

So whatever is not understood is a barrier, and keeps every order that it had. That holds for a
kernel that no operator claims, and for a fork to or a join from a stream of the user's.

An operator's memory is its tensors, all that the allocator gave out while it ran, and any other
allocation that the parameters of a library's kernel point into, such as cuBLAS's workspace. That
may itself have been allocated under the capture, by the first product on a stream.
Dependencies go by address, so they cover memory that is freed and used again.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._compat import driver
from .._compat.allocator import AllocationLog
from .._compat.driver import Edge, NodeType
from . import scheduler
from .operator_log import LoggedOperator
from .scheduler import Access, Placement
from .spans import Span, SpanSet

#: Mangled names of torch's own kernels, which use only tensors.
_ATEN = ("_ZN2at6native", "_ZN2at4cuda")
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 32, 1 << 57
_WORKSPACE_BYTES = 1 << 20
#: An operator's time where it cannot be measured: so much for each node and for each byte.
_NODE_SECONDS, _BYTE_SECONDS = 2.5e-6, 1e-12


class Stretch:
    """Operators that may run side by side. See Note [Branches]."""

    def __init__(self, groups: list[list[int]], accesses: list[Access]) -> None:
        """`groups` has the nodes of each operator."""
        self.groups = groups
        self.estimated_seconds = [
            len(nodes) * _NODE_SECONDS + sum(b - a for a, b in (*reads, *writes)) * _BYTE_SECONDS
            for nodes, (reads, writes) in zip(groups, accesses, strict=True)
        ]
        self.needs = scheduler.dependencies(accesses)
        for needed in self.needs[1:]:
            needed |= set() if needed else {0}
        followers = scheduler.followers_of(self.needs)
        self.needs[-1] |= {index for index, each in enumerate(followers[:-1]) if not each}

    def links(self, placements: Sequence[Placement]) -> Iterator[tuple[int, int, bool]]:
        """Yield the two nodes of each edge between operators, and whether it stays on a stream."""
        tails: dict[int, int] = {}
        for index, stream, _ in placements:
            if stream in tails:
                yield self.groups[tails[stream]][-1], self.groups[index][0], True
            tails[stream] = index
        for index, _, waits in placements:
            yield from ((self.groups[each][-1], self.groups[index][0], False) for each in waits)


class Topology:
    """The nodes and edges of a graph, and its stretches."""

    def __init__(
        self, graph: int, operators: Sequence[LoggedOperator], allocations: AllocationLog
    ) -> None:
        self._allocated = allocations.allocated
        self._workspaces = SpanSet(
            span
            for operator in operators
            for span in self._temporaries(operator)
            if span in allocations.lasting
        )
        self.nodes, self.edges = driver.nodes(graph), driver.edges(graph)
        self._types = {node: driver.node_type(node) for node in self.nodes}
        self._incoming: dict[int, list[Edge]] = defaultdict(list)
        self._outgoing: dict[int, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            self._incoming[edge.end].append(edge)
            self._outgoing[edge.start].append(edge)
        understood = [each for each in operators if each.is_understood and each.nodes]
        self.stretches = []
        for members in self._chains(understood):
            accesses = list(map(self.access, members))
            self.stretches.append(Stretch(list(map(self._group, members)), accesses))

    @property
    def has_only_plain_nodes(self) -> bool:
        return set(self._types.values()) <= set(NodeType)

    @property
    def can_be_rewired(self) -> bool:
        """The nodes that are not plain belong to no stretch, and so keep their edges."""
        return set(self._types.values()) <= {*NodeType, *driver.HOST_AND_EVENT_NODES}

    def groups(self) -> list[list[int]]:
        """Return all nodes in order, with those of each operator of a stretch together."""
        firsts = {node: g[0] for stretch in self.stretches for g in stretch.groups for node in g}
        grouped = itertools.groupby(self.nodes, lambda node: firsts.get(node, node))
        return [list(group) for _, group in grouped]

    def rewired(self, schedules: Sequence[Sequence[Placement]]) -> list[Edge]:
        """Return the graph's edges with each stretch placed as its schedule says."""
        loose = {group[0] for stretch in self.stretches for group in stretch.groups[1:]}
        edges = [edge for edge in self.edges if edge.end not in loose]
        for stretch, placements in zip(self.stretches, schedules, strict=True):
            for start, end, is_on_one_stream in stretch.links(placements):
                # A kernel that may begin while the one before it ends may do so after any kernel.
                keeps_data = is_on_one_stream and self._types[start] == NodeType.KERNEL
                edges.append(Edge(start, end, self._incoming[end][0].data if keeps_data else 0))
        return edges

    def _group(self, operator: LoggedOperator) -> list[int]:
        return self.nodes[operator.nodes.start : operator.nodes.stop]

    def _chains(self, operators: Sequence[LoggedOperator]) -> Iterator[list[LoggedOperator]]:
        chain: list[LoggedOperator] = []
        for operator in operators:
            group = self._group(operator)
            if not all(itertools.starmap(self._are_chained, itertools.pairwise(group))):
                continue
            if chain and not self._are_chained(self._group(chain[-1])[-1], group[0]):
                yield from [chain] * (len(chain) > 3)
                chain = []
            chain.append(operator)
        yield from [chain] * (len(chain) > 3)

    def _are_chained(self, first: int, second: int) -> bool:
        edges = self._outgoing[first]
        return len(edges) == 1 and edges == self._incoming[second]

    def access(self, operator: LoggedOperator) -> Access:
        """Return the memory of an operator that is understood."""
        nodes, writes = self._group(operator), [*operator.writes, *self._allocated[operator.mark]]
        if operator.is_a_product:
            # From torch 2.15, each product allocates a workspace. Most leave theirs unused.
            large = [s for s in self._temporaries(operator) if s[1] - s[0] >= _WORKSPACE_BYTES]
            if workspaces := [operator.workspace] if operator.workspace else large:
                pointed_to = SpanSet((address, address + 1) for address in addresses_in(nodes))
                writes = [span for span in writes if span not in workspaces]
                writes += filter(pointed_to.meeting, workspaces)
        kernels = (node for node in nodes if self._types[node] == NodeType.KERNEL)
        if foreign := [n for n in kernels if not driver.kernel_name(n).startswith(_ATEN)]:
            known = SpanSet([*operator.reads, *writes])
            hidden = [address for address in addresses_in(foreign) if address not in known]
            writes += (s for a in hidden for s in self._workspaces.meeting((a, a + 1)))
            # Negative spans, so that these conflict with each other and not with tensors nearby.
            bases = filter(None, set(map(driver.allocation_at, hidden)))
            writes += [(-base, 1 - base) for base in bases]
        return Access(operator.reads, writes)

    def _temporaries(self, operator: LoggedOperator) -> list[Span]:
        """Return what was allocated during a call, other than for its results."""
        results = SpanSet(operator.writes)
        return [span for span in self._allocated[operator.mark] if not results.meeting(span)]


def addresses_in(nodes: Sequence[int]) -> set[int]:
    """Return the words in these nodes' parameters that could be addresses."""
    words = set[int]().union(*map(driver.parameter_words, nodes))
    return {word for word in words if _LOWEST_ADDRESS <= word < _HIGHEST_ADDRESS}
