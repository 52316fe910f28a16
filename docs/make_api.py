"""Writes docs/api.md from the docstrings of jostle's public names: `python docs/make_api.py`.

Docstrings and type annotations are read from the source text. As objects, they print differently from one
release of Python or JAX to the next.
"""

import ast
import dataclasses
import functools
import inspect
import re
import sys
from pathlib import Path

import docstring_parser

import jostle
from jostle.engine import attacks

PAGE = Path(__file__).with_name("api.md")
# Each topic has a title, the page that explains it, and its names.
TOPICS = [
    ("Evaluation", "evaluating", "evaluate evaluate_union join_hosts Progress InputError EvaluationWarning"),
    ("Results", "evaluating", "Result load_result Status Cost Finding Union"),
    ("Models", "models", "Classifier from_torch load_model save_model bpda defend"),
    ("Threat models", "threats", "Linf L2 L1 L0 Spatial Patch UniversalPatch train_patch"),
    (
        "Attacks",
        "attacks",
        "Auto AutoAttack PGD PlainPGD FGSM MultiTargeted ODI APGD FAB FMN Square SPSA RandomSearch LabelOnly "
        "SparsePGD SigmaZero SparseSearch PatchPGD PatchSearch Grid WorstOf",
    ),
    ("Diagnostics", "diagnostics", "diagnose check_convergence check_monotonicity Diagnosis"),
    ("Certificates", "certificates", "certify Certificate load_certificate ContradictionError"),
    ("Natural shift", "shift", "measure_shift Shift load_shift"),
    ("Training", "training", "perturb Hemisphere"),
    ("Your own threat or criterion", "extending", "Threat Ball Posed Criterion"),
    (
        "Your own attack",
        "writing-an-attack",
        "Attack RestartAttack Kernel Task Reply Run Item RunTable ItemTable Round Summary SearchView",
    ),
]
HOMES = {name: module for module in (jostle, attacks) for name in module.__all__}
HEADER = """\
# API reference

<!-- Generated from the docstrings by `python docs/make_api.py`. Edit those, not this page. -->

The [glossary](evaluating.md#glossary) defines break, survivor, margin, pass and lane.
"""
_WIDTH = 100
_SECTIONS = {"param": "Arguments", "attribute": "Attributes"}


@functools.cache
def _definitions(module_name):
    tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _node(item):
    return _definitions(item.__module__)[item.__name__]


def _own_classes(cls):
    """Returns the class and those of its bases that jostle defines."""
    return [each for each in cls.__mro__ if each.__module__.startswith("jostle.")]


def _link(name):
    return f"[`{name}`](#{name.lower()})"


def _one_line(text):
    return " ".join((text or "").split())


def _prose(text):
    """Fences the doctests in a description, which Markdown would take for quotations."""
    paragraphs = re.split(r"\n\s*\n", text.strip())
    return [
        f"```text\n{inspect.cleandoc(each)}\n```" if each.lstrip().startswith(">>>") else each
        for each in paragraphs
        if each
    ]


def _docstring(node):
    """Returns a Google-style docstring as blocks of Markdown."""
    parsed = docstring_parser.parse(ast.get_docstring(node) or "", docstring_parser.Style.GOOGLE)
    blocks = _prose(parsed.description or "")
    for kind, title in _SECTIONS.items():
        entries = [each for each in parsed.params if each.args[0] == kind]
        lines = [f"- `{each.arg_name}`: {_one_line(each.description)}" for each in entries]
        if lines:
            blocks += [f"{title}:", "\n".join(lines)]
    for each in parsed.many_returns:
        verb = "Yields" if each.is_generator else "Returns"
        # The parser takes whatever precedes a colon for a type.
        text = ": ".join(filter(None, [each.type_name, each.description]))
        blocks.append(f"{verb}: {_one_line(text)}")
    blocks += [f"Raises `{each.type_name}`: {_one_line(each.description)}" for each in parsed.raises]
    for each in parsed.examples:
        blocks += _prose(each.description or "")
    return blocks


def _is_literal(value):
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _signature(name, item, annotations, returns=None):
    """Returns a signature in a code block, with one parameter to a line if it is long."""
    words = []
    for parameter in inspect.signature(item).parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        word = stars + parameter.name
        if annotations.get(parameter.name):
            word += f": {ast.unparse(annotations[parameter.name])}"
        if parameter.default is not parameter.empty:
            word += f" = {parameter.default!r}" if _is_literal(parameter.default) else " = ..."
        words.append(word)
    arrow = " -> " + ast.unparse(returns).strip("'") if returns else ""
    text = f"{name}({', '.join(words)}){arrow}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){arrow}"])
    return f"```text\n{text}\n```"


def _annotations(function_node):
    return {each.arg: each.annotation for each in ast.walk(function_node.args) if isinstance(each, ast.arg)}


def _function(name, item, node):
    return [_signature(name, item, _annotations(node), node.returns), *_docstring(node)]


def _constructor(name, cls):
    """Returns the signature of a class that takes arguments and can be instantiated."""
    annotations = {}
    for each in reversed(_own_classes(cls)):
        for node in _node(each).body:
            if isinstance(node, ast.AnnAssign):
                annotations[node.target.id] = node.annotation
            elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
                annotations |= _annotations(node)
    has_arguments = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    if not (has_arguments or (annotations and "__init__" in vars(cls))) or inspect.isabstract(cls):
        return []
    return [_signature(name, cls, annotations)]


def _members(cls):
    """Documents the public methods and properties that a class adds to its bases or describes anew."""
    # The built-in attacks and threats only fill in the methods of their base classes.
    is_base = cls is jostle.Threat or inspect.isabstract(cls)
    if issubclass(cls, (attacks.Attack, jostle.Threat)) and not is_base:
        return []
    blocks = []
    for node in _node(cls).body:
        if not isinstance(node, ast.FunctionDef) or (node.name.startswith("_") and node.name != "__call__"):
            continue
        member = getattr(cls, node.name)
        is_abstract = getattr(member, "__isabstractmethod__", False)
        if not (ast.get_docstring(node) or is_abstract):
            continue
        blocks.append(f"#### `{cls.__name__}.{node.name}`")
        if isinstance(member, property | functools.cached_property):
            blocks += [f"A property, of type `{ast.unparse(node.returns)}`.", *_docstring(node)]
        else:
            blocks += _function(node.name, member, node)
        if is_abstract:
            blocks.append("A subclass must define it.")
    return blocks


def _entry(name):
    item, full_name = getattr(HOMES[name], name), f"{HOMES[name].__name__}.{name}"
    if not inspect.isclass(item):
        return [f"### `{name}`", *_function(full_name, item, _node(item))]
    blocks = [f"### `{name}`", *_constructor(full_name, item), *_docstring(_node(item))]
    bases = [_link(each.__name__) for each in _own_classes(item)[1:] if each.__name__ in HOMES]
    if bases:
        blocks.append(f"Inherits from {' and '.join(bases)}.")
    return blocks + _members(item)


def render():
    """Returns the text of the page."""
    listed = [name for _, _, names in TOPICS for name in names.split()]
    if sorted(listed) != sorted(HOMES):
        raise ValueError(f"TOPICS must list each public name once; check {sorted(HOMES.keys() ^ listed)}")
    index, blocks = ["| Topic | Names |", "| --- | --- |"], []
    for title, page, names in TOPICS:
        index.append(f"| {title} | {', '.join(map(_link, names.split()))} |")
        home = HOMES[names.split()[0]].__name__
        blocks += [f"## {title}", f"Import these from `{home}`. The guide is [{page}.md]({page}.md)."]
        for name in names.split():
            blocks += _entry(name)
    return "\n\n".join([HEADER.strip(), "\n".join(index), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
