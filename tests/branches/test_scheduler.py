"""The scheduler is a pure function, so these hold on any machine."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from te_graph_runtime._branches import scheduler
from te_graph_runtime._branches.scheduler import Access
from te_graph_runtime._branches.spans import SpanSet

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
spans = st.tuples(st.integers(0, 40), st.integers(1, 6)).map(lambda s: (s[0], s[0] + s[1]))
accesses = st.builds(Access, st.lists(spans, max_size=3), st.lists(spans, max_size=2))
programs = st.lists(st.tuples(accesses, st.floats(1e-6, 1e-4)), min_size=1, max_size=30)


def cells(some):
    return {cell for span in some for cell in range(*span)}


def conflict(first, second):
    (reads, writes), (other_reads, other_writes) = map(cells, first), map(cells, second)
    return bool(writes & (other_reads | other_writes) or reads & other_writes)


def before_each(placements):
    """Return for each operator all that are sure to have ended when it starts."""
    before, tails = {}, {}
    for index, stream, waits in placements:
        direct = [*waits, *[tails[stream]]] if stream in tails else waits
        before[index] = set(direct).union(*(before[each] for each in direct))
        tails[stream] = index
    return before


def length(placements, seconds):
    ends = {}
    for index, earlier in before_each(placements).items():
        ends[index] = seconds[index] + max((ends[each] for each in earlier), default=0)
    return max(ends.values())


@seeded
@given(programs, st.integers(1, 5))
def test_operators_that_conflict_keep_their_order(program, streams):
    used, seconds = zip(*program, strict=True)
    needs = scheduler.dependencies(used)
    for placements in (
        scheduler.schedule(needs, seconds, streams),
        scheduler.most_reordered(needs),
    ):
        before = before_each(placements)
        assert sorted(each.operator for each in placements) == list(range(len(used)))
        assert all(0 <= each.stream < streams for each in placements)
        for first, second in itertools.combinations(range(len(used)), 2):
            assert first in before[second] or not conflict(used[first], used[second])


@seeded
@given(programs)
def test_no_dependency_is_made_up(program):
    used = [access for access, _ in program]
    for index, needed in enumerate(scheduler.dependencies(used)):
        assert all(each < index and conflict(used[each], used[index]) for each in needed)


@seeded
@given(programs, st.integers(1, 5))
def test_a_schedule_lies_between_the_critical_path_and_the_serial_time(program, streams):
    used, seconds = zip(*program, strict=True)
    needs = scheduler.dependencies(used)
    path = scheduler.critical_path(needs, seconds)
    assert all(first in needs[second] for first, second in itertools.pairwise(path))
    found = length(scheduler.schedule(needs, seconds, streams), seconds)
    assert sum(seconds[each] for each in path) * 0.999 <= found <= sum(seconds) * 1.001


def test_long_side_work_runs_beside_a_chain_of_short_kernels():
    needs, seconds = [set(), {0}, {0}, {2}, {3}, {1, 4}], [1e-5, 3e-5, 1e-5, 1e-5, 1e-5, 1e-5]
    assert length(scheduler.schedule(needs, seconds, 2), seconds) <= 5.001e-5


@seeded
@given(st.lists(spans), spans)
def test_a_span_set_is_a_set_of_bytes(members, probe):
    found, expected = SpanSet(members), cells(members)
    assert cells(found) == expected and (probe[0] in found) == (probe[0] in expected)
    assert cells(found.within(probe)) == cells([probe]) & expected
    assert cells(found.outside(probe)) == cells([probe]) - expected
