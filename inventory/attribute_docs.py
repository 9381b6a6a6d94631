"""The docstrings under a model's fields, read from its source."""

import ast
import inspect
import textwrap
from itertools import pairwise


def attribute_docs(model: type) -> dict[str, str]:
    """By field, with those of its own package's base classes."""
    docs = {}
    for owner in reversed(model.__mro__):
        if not owner.__module__.startswith("railcheck."):
            continue
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = inspect.cleandoc(text)
    return docs
