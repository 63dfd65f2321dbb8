"""Seeded changes to JSON, to Python text and to a zip's headers, which mostly keep their outer form."""

import ast
import copy
import re

LONG = 40_000
_TEXTS = ["", " ", "\0", "\ud800", "\x1b[2J", "é", "\n", "[/b]", "<b>", "-1", "../up", "../../up.py", "in0", "1 // 0"]
_TEXTS += ["a" * LONG, "9" * 5000, "-" * 9000 + "1", "(" * 300, "+".join("1" * 900), "not " * 9000 + "1"]
_VALUES = [None, True, False, 0, -1, 1.5, 2**63, 10**400, 1e308, 5e-324, float("nan"), float("inf"), [], [[]], {}]

_EXPRESSIONS = """
    0; 1; -1; 2**62; 2**63 - 1; 1e999; 1j; None; True; ...; ''; b'a'; 'float32'; '\\ud800'; (); (1,); [[]]; {}; {1}
    in0; out0; in0.shape; in0.shape[9]; in0.dtype; in0.stride(); tl; tl.float32; torch.float16; triton.jit; plan; tune()
    tune(1, 2); tune([]); empty(); empty((), 'int8'); empty((-1,), 'int8'); empty_like(in0); range(9); f'{in0!r:{1}}'
    lambda m: m; lambda m: m['n']; lambda: 0; (z := 1); [z for z in in0]; tl.constexpr(); float('inf'); __import__
"""
_WRAPPERS = """
    -(@); not (@); (@)[0]; (@)[::-1]; (@)[1:]; (@)[@]; (@)(); (@).shape; (@).dtype; (@).numel(); (@).stride(@); (@, @)
    (*(@),); (@) * (@); (@) + (@); (@) // 0; (@) % (@); (@) ** 62; (@) << 62; 1 < (@) < 2; (@) if (@) else (@)
    (@) and (@); min(@); max(@, @); cdiv(1, @); len(@); int(@); prod(@); tuple(@); next_power_of_2(@); tune(@)
    empty(@, 'int8'); empty((1,), @); empty(@, dtype=@); tl.constexpr(@); lambda m: (@); (@).T; (@).sum(@); f(**(@))
"""
_STATEMENTS = [
    *["pass", "return", "return in0", "del in0", "import os", "import torch", "from . import a", "global a", "a: int"],
    *["a = b = in0.shape", "*a, b = in0.shape", "a, *b, c = ()", "a += 1", "in0 = 1", "A = tl.constexpr(1)", "A = 1.5"],
    *["for a in range(2**62): pass", "for a, b in range(2): pass", "while 1: pass", "class A: pass", "assert 0"],
    *["def plan(): pass", "A = constexpr()", "A: int = -1", "a = tune(1)", "A = 1; B = 2", "import triton as A"],
]
_PIECES = ["```", "~~~", "</think>", "\\\n", "\t", "\r", "\f", ";", "'''", "#", "\ufeff", "\u202e", *_TEXTS]


def _listed(text):
    return re.split(r"; |\n +", text.strip())


def changed_json(data, rng):
    """A copy with one to three places changed."""
    root = [copy.deepcopy(data)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(_places(root))
        holder, key = rng.choice(places)
        old, (other, there) = holder[key], rng.choice(places)
        match rng.randrange(7):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[there])
            case 2 if isinstance(old, list):
                old += copy.deepcopy(old)
            case 3 if isinstance(old, str):
                holder[key] = changed_code(old, rng) if rng.random() < 0.5 else old + rng.choice(_TEXTS)
            case 4:
                for _ in range(rng.choice([1, 1, 200, 600])):
                    old = rng.choice([[old], {"a": old}])
                holder[key] = old
                break  # too deep to copy
            case _:
                holder[key] = copy.deepcopy(rng.choice(_TEXTS if rng.random() < 0.4 else _VALUES))
    return root[0]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def changed_code(text, rng):
    """In its tree where it has one, and otherwise or sometimes in its words."""
    try:
        if rng.random() < 0.75:
            return _changed_tree(ast.parse(text), rng)
    except (SyntaxError, ValueError, RecursionError, MemoryError, IndexError):
        pass
    words = re.findall(r"\w+|\s+|.", text) or [""]
    word = words[at := rng.randrange(len(words))]
    stretched = word * (LONG // max(len(word), 1))
    words[at] = rng.choice(["", rng.choice(words), word + rng.choice(_PIECES), stretched, stretched + "?"])
    return "".join(words[: rng.choice([None, None, None, at + 1])])


def _changed_tree(module, rng):
    # Most of a reader's rules are about the last function, a plan, so that gets most of the changes.
    nodes = list(ast.walk(rng.choice([module, module.body[-1], module.body[-1]])))
    if rng.random() < 0.3:
        lists = [x for node in nodes for _, x in ast.iter_fields(node) if isinstance(x, list) and x]
        at = rng.randrange(len(items := rng.choice(lists)))
        new = ast.parse(rng.choice(_STATEMENTS)).body if isinstance(items[at], ast.stmt) else items[:1]
        changes = [[], [items[at]] * rng.choice([2, 2, 200]), [*new, items[at]]]
        if isinstance(items[at], ast.stmt):
            [loop] = ast.parse("for _ in range(400): pass").body
            loop.body = [items[at]]
            changes.append([loop])
        items[at : at + 1] = rng.choice(changes)
        return ast.unparse(module) + "\n"
    expressions = [node for node in nodes if isinstance(node, ast.expr)]
    old = rng.choice(expressions)
    new = rng.choice([ast.unparse(old), ast.unparse(rng.choice(expressions)), rng.choice(_listed(_EXPRESSIONS))])
    if isinstance(old, ast.Constant) and isinstance(old.value, str) and rng.random() < 0.5:
        new = repr(rng.choice(_TEXTS))
    wrapper = rng.choice(_listed(_WRAPPERS))
    for _ in range(rng.choice([0, 1, 1, 2, 45])):
        new = wrapper.replace("@", new) if len(new) < 5000 else new

    class Replacing(ast.NodeTransformer):
        def visit(self, node):
            return ast.Name(f"({new})") if node is old else self.generic_visit(node)

    return ast.unparse(Replacing().visit(module)) + "\n"


def changed_zip(data, rng):
    """Fields of its headers get extreme values."""
    data, headers = bytearray(data), [found.start() for found in re.finditer(rb"PK(\x01\x02|\x03\x04|\x05\x06)", data)]
    for _ in range(rng.randint(1, 3)):
        at, width = rng.choice(headers) + rng.randrange(4, 50, 2), rng.choice([1, 2, 4])
        data[at : at + width] = rng.choice([b"\xff" * width, bytes(width), rng.randbytes(width), b"\x08", b""])
    return bytes(data)
