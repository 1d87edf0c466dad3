"""The patch language, on small sources."""

import ast
import textwrap
from pathlib import Path

import pytest

from te_sync.editing import Module
from te_sync.language.journal import Journal
from te_sync.language.source import Source, header

FUNCTION = '''\
def f(a, b=1):  # header
    """Doc."""
    # about x
    x = g(a, key=b)
    for item in x:
        text = """one
  two é"""
        h(item, text)  # trailing
    return x
'''


def edited(edit, text=FUNCTION):
    module = Module(Source(text), Journal(Path(__file__)))
    edit(module)
    return module.source.text, module.journal


def result(edit, text=FUNCTION):
    text, journal = edited(edit, text)
    assert journal.failures == []
    return text


@pytest.mark.parametrize(
    ("pattern", "code", "count"),
    [
        ("g(...)", "g(); g(1, k=2); o.g()", 2),
        ("g($x, $x)", "g(a.b, (a\n.b)); g(a, b)", 1),
        ("g(..., k=1)", "g(0, j=2, k=1); g(k=2); g(k=True)", 1),
        ("g(1)", "g(1, k=2); g(1.0)", 0),
        ("'a'", 'x = "a"; y = b"a"', 1),
        ("if c: ...", "if (c):\n a\n b\nelse:\n d\nif not c: e", 1),
        ("with a(), ...: ...", "with a(), b(): c\nwith b(), a(): c", 1),
        ("x = ...", "x = 1; x += 1; y = x", 1),
    ],
)
def test_patterns_see_structure_and_not_spelling(pattern, code, count):
    result(lambda module: module.find(pattern, count=count), code + "\n")


def test_replacing_keeps_precedence():
    def edit(module):
        module.find("g($x)").replace("$x.real + 1")

    assert result(edit, "y = 2 * g(a - b)\n") == "y = 2 * ((a - b).real + 1)\n"


def test_wrapping_keeps_comments_and_the_value_of_strings():
    text = result(lambda module: module.find("for item in x: ...").replace("with lock:\n    $_"))
    assert '    with lock:\n        for item in x:\n            text = """one\n  two é"""\n' in text
    assert "            h(item, text)  # trailing\n" in text


def test_extracting_moves_statements_with_their_comments():
    def edit(module):
        run = module.find("x = ...").through("for item in x: ...")
        run.extract(
            "def k(a, b):\n    $_\n    return x", before=module.scope("f"), leave="x = k(a, b)"
        )

    text = result(edit)
    assert text.startswith("def k(a, b):\n    # about x\n    x = g(a, key=b)\n")
    assert text.endswith('    """Doc."""\n    x = k(a, b)\n    return x\n')


def test_parameters_and_arguments():
    def edit(module):
        module.scope("f").add_parameter("c: int = 2")
        module.scope("f").keep_positional("a")
        module.find("g(...)").add_argument("c=c")

    text = result(edit)
    assert text.startswith("def f(\n    a,\n    *,\n    b=1,\n    c: int = 2,\n):  # header\n")
    assert "g(a, key=b, c=c)" in text


def test_imports_are_redirected_at_any_depth():
    code = (
        "import os\nfrom .a import (b,\n c as d)\ndef f():\n    from transformer_engine import g\n"
    )
    expected = "import os\nfrom ._te import b, c as d\ndef f():\n    from ._te import g\n"
    assert result(lambda module: module.redirect_imports("_te"), code) == expected


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda m: m.find("k(...)").remove(), "expected 1 match(es), found 0"),
        (lambda m: m.find("x").replace("y"), "expected 1 match(es), found 3"),
        (lambda m: m.scope("k").find("x").remove(), "found 0"),
        (lambda m: m.find("g($a, key=b)").replace("g( $a, key = b )"), "changes nothing"),
        (lambda m: m.find("g(...)").remove(), "part of a statement"),
        (lambda m: m.find("g(...)").replace("$other"), "does not bind"),
        (lambda m: m.find("g(...)").add_argument("key=1"), "already passes"),
        (lambda m: m.scope("f").add_parameter("b=2"), "already has"),
        (lambda m: m.find("text = ...").through("h(...)").remove(), "not valid Python"),
    ],
)
def test_a_failed_edit_is_noted_with_its_line_and_changes_nothing(edit, problem):
    text, journal = edited(edit)
    (failure,) = journal.failures
    assert problem in failure.problem and failure.line == edit.__code__.co_firstlineno
    assert text == FUNCTION


def test_a_fingerprint_covers_lost_code_and_context_but_not_layout():
    def fingerprint(text):
        _, journal = edited(lambda module: module.find("y = g($a, ...)").replace("y = $a"), text)
        return journal.contexts[0].fingerprint

    base = fingerprint("y = g(a, 'b')\n")
    assert base == fingerprint('y = g(\n    other,  # carried over\n    "b",\n)\n')
    assert base != fingerprint("y = g(a, 'c')\n")
    assert base != fingerprint("if c:\n" + textwrap.indent("y = g(a, 'b')\n", "  "))


@pytest.mark.parametrize(
    "text",
    [
        "if any((a for a, (b, c) in d))",
        "for a, b in sorted(c, key=lambda: 1)",
        "while a[*b, 1] and a[1:2, 3] and a[()]",
        "if f'{a['b']}' in c",
    ],
)
def test_a_header_is_spelled_alike_on_every_python(text):
    code = text.replace("*b, 1", "(*b, 1)").replace("'b'", '"b"')  # As Python 3.10 needs it.
    assert header(ast.parse(f"{code}: pass").body[0]) == text
