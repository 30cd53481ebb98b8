"""Resolves `$ref` within one schema document. Nothing is ever fetched."""

from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

_ROOT = "https://schema.invalid/root"  # urljoin resolves only against a scheme that it knows
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")


class References:
    def __init__(self, root: Any) -> None:
        self._by_uri: dict[str, Any] = {_ROOT: root}
        self._base_of: dict[int, str] = {}
        self._dynamic_anchors: list[object] = []
        self._index(root, _ROOT)

    @property
    def has_dynamic_scope(self) -> bool:
        """Whether a dynamic reference could have more than one target."""
        return len(set(self._dynamic_anchors)) < len(self._dynamic_anchors)

    def target(self, holder: dict[str, Any], reference: str) -> Any:
        """Returns what a reference in `holder` points to. Raises `LookupError` if the document does not have it."""
        # Generators put an id on every subschema, and still mean their pointers to start at the root.
        for base in (self._base_of.get(id(holder), _ROOT), _ROOT):
            try:
                return self._look_up(_joined(base, reference))
            except (LookupError, TypeError, ValueError):
                continue
        raise LookupError(reference)

    def _look_up(self, uri: str) -> Any:
        document, fragment = urldefrag(uri)
        if document not in self._by_uri:
            self._by_uri[document] = _meta_schema(document)
            self._index(self._by_uri[document], document)
        if not (pointer := unquote(fragment)).startswith("/"):
            return self._by_uri[uri if pointer else document]
        found = self._by_uri[document]
        for step in pointer.split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for each in node:
                self._index(each, base)
        if not isinstance(node, dict):
            return
        if isinstance(name := node.get("$id", node.get("id")), str):
            uri = _joined(base, name).removesuffix("#")
            self._by_uri.setdefault(uri, node)
            base = base if "#" in uri else uri
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := node.get(keyword), str):
                self._by_uri.setdefault(f"{base}#{anchor}", node)
        self._dynamic_anchors += [str(node[key]) for key in ("$dynamicAnchor", "$recursiveAnchor") if key in node]
        self._base_of[id(node)] = base
        for keyword, value in node.items():
            if keyword not in _DATA_KEYWORDS and isinstance(value, dict | list):
                is_by_name = keyword in _SCHEMAS_BY_NAME
                self._index(list(value.values()) if is_by_name and isinstance(value, dict) else value, base)


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _meta_schema(uri: str) -> Any:
    """Returns one of the specification's own schemas, which the validator has built in."""

    def refuse(uri: str, /) -> NoReturn:
        raise LookupError(uri)

    try:
        return jsonschema_rs.Registry([(_ROOT, {"$ref": uri})], retriever=refuse).resolver(_ROOT).lookup(uri).contents
    except (ValueError, jsonschema_rs.ReferencingError):
        raise LookupError(uri) from None
