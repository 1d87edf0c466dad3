"""The lifetimes in a pool, without tensors."""

import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from te_graph_runtime import pipeline_order
from te_graph_runtime._graphs.loans import Loans
from te_graph_runtime._graphs.windows import Windows


class Pending:
    name, is_owed_a_pass, overwritten_by = "layer", True, None

    def overwrite(self, name):
        self.overwritten_by = name


def two_layers():
    windows, a, b = Windows(), Pending(), Pending()
    for start, end, pending in ((1, 4, a), (2, 3, b)):
        windows.declare(start, end)
        windows.open(start, pending)
    return windows, a, b


def test_the_example_of_the_note():
    windows, a, b = two_layers()
    assert [windows.blocker(windows.endangered(i)) for i in (1, 2, 3, 4, 5)] == [a, b, None, b, a]
    windows.overwrite(windows.endangered(4), "A")
    assert (a.overwritten_by, b.overwritten_by) == (None, "A")
    windows.close(1)
    assert not windows.opened


def test_a_pass_that_died_or_is_owed_nothing_blocks_nothing():
    windows, a, b = two_layers()
    a.is_owed_a_pass = False
    del b
    assert windows.blocker(windows.endangered(1)) is None


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20), st.booleans()), max_size=12))
def test_any_windows_follow_the_rule(changes):
    windows, opened = Windows(), {}
    for start, length, opens in changes:
        if opens:
            opened[start] = start + length, Pending()
            windows.declare(start, start + length)
            windows.open(start, opened[start][1])
        else:
            opened.pop(start, None)
            windows.close(start)
        for index in range(1, 90):
            outside = [s for s, (end, _) in opened.items() if not s < index <= end]
            assert windows.endangered(index) == sum(1 << s for s in outside)


def most_lines_for_a_call(microbatches, stages, layers):
    """Play two pipeline steps, and count the lines of Python that each pass of the second takes."""
    windows, pending, starts, passes = Windows(), Pending(), {}, []
    for kind, _, microbatch in pipeline_order(microbatches, stages=stages).passes():
        for layer in range(layers)[:: 1 if kind == "forward" else -1]:
            index = len(passes) + 1
            passes.append((index, starts.setdefault((microbatch, layer), index)))
            windows.declare(passes[-1][1], index)
    lines = []

    def count(frame, event, _):
        lines[-1] += 1
        return count

    for index, start in passes * 2:
        lines.append(0)
        outer = sys.gettrace()
        sys.settrace(count)
        endangered = windows.endangered(index)
        windows.open(start, pending) if index == start else windows.close(start)
        sys.settrace(outer)
        assert not endangered
    return max(lines[len(passes) :])


def test_a_call_costs_the_same_however_much_is_in_flight():
    assert most_lines_for_a_call(32, 8, 16) == most_lines_for_a_call(1, 1, 1)


def test_a_loan_ends_when_its_graph_or_an_earlier_one_replays():
    class User:
        reclaimed = 0

        def reclaim(self):
            self.reclaimed += 1

    loans, early, late = Loans(), User(), User()
    loans.lend(early, 3), loans.lend(late, 4)
    loans.end(4)
    assert (early.reclaimed, late.reclaimed, loans.latest) == (0, 1, 3)
    loans.end(1)
    assert (early.reclaimed, late.reclaimed, loans.latest) == (1, 1, 0)
