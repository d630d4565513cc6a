"""Reads a package's source for the private names of other libraries that it uses."""

import ast
import re

PRIVATE = re.compile(r"_(?!paramd)[a-zA-Z]\w*")


def trees_of(package):
    files = [*package.rglob("*.py"), *package.rglob("*.pyi")]
    return [ast.parse(file.read_text()) for file in files if file.parent.name != "_upstream"]


def words_in(trees):
    """Every name that the code uses or defines, and every word of its strings but docstrings."""
    words = set()
    for tree in trees:
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            texts = [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
            if id(node) not in docstrings:
                words.update(re.findall(r"\w+", " ".join(texts)))
    return words


def foreign_names(trees, members):
    """A private name is another library's if it is imported from one, or is not defined here.

    So is one of `members`, the names in the libraries' classes, unless it is an attribute of
    `self` in a class that has no base.
    """
    defined, used, ambiguous, imported = set(), set(), set(), set()

    def visit(node, is_in_subclass):
        match node:
            case ast.ImportFrom(module=module) if not module.startswith(("paramd", "__future__")):
                for alias in node.names:
                    if "._" in f"{module}.{alias.name}":
                        imported.add(alias.name)
            case ast.alias(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.ClassDef(name=name, bases=bases):
                defined.add(name)
                is_in_subclass = bool(bases)
            case ast.FunctionDef(name=name):
                defined.add(name)
                ambiguous.update([name] * is_in_subclass)
            case ast.Attribute(attr=name, value=ast.Name(id="self"), ctx=context):
                (defined if isinstance(context, ast.Store) else used).add(name)
                ambiguous.update([name] * is_in_subclass)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(str(name)):
                used.add(name)
                ambiguous.add(name)
        for child in ast.iter_child_nodes(node):
            visit(child, is_in_subclass)

    for tree in trees:
        visit(tree, False)
    return imported | set(filter(PRIVATE.fullmatch, (used - defined) | (ambiguous & members)))
