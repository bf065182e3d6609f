"""Writes the middle of api.md from the code: python docs/make_api.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
BEGIN, END = "<!-- From here on, make_api.py writes this page. -->\n", "<!-- Its part ends here. -->\n"

# None stands for a module's `__all__`.
MODULES: dict[str, list[str] | None] = {
    "kvcompress": None,
    "kvcompress.core.layout": ["Layout", "LayerLayout"],
    "kvcompress.storage.stats": ["StoreStats", "TierStats"],
    "kvcompress.connectors.vllm": ["transfer_config"],
    "kvcompress.connectors.paged": None,
    "kvcompress.eval.tasks": None,
    "kvcompress.research": None,
    "kvcompress.storage.tier": ["Tier"],
    "kvcompress.storage.conformance": ["TierConformance"],
}
_TASK = "case read_answer read_reply settings"
# Each class's public methods and properties. The others may change.
MEMBERS = {
    "Codec": "settings_type lossy spec encode decode shortened layer_groups exact_tokens fitted least_bytes "
    "encode_pieces decode_into prepare runs_natively encode_batch decode_batch warm_up format_version for_format "
    "longest_frame",
    "Documents": "add generate",
    "Drift": f"name {_TASK}",
    "EntropyCoder": "encode decode encode_symbols decode_symbols",
    "KVCache": "tokens nbytes device parts select copy to_dtype to_device empty of read write",
    "Layer": "layout",
    "LayerLayout": "tokens first_head heads total_heads tensors states window parts nbytes",
    "Layout": "start end num_layers layers model lossy notes tokens values nbytes positions select",
    "Loaded": "end lossy",
    "LoadPlan": "tokens end",
    "ModelId": "name digest",
    "Namespace": "of",
    "Needle": f"name {_TASK}",
    "PagedCache": "device shape gather scatter",
    "PagedStore": "lookup plan load save protect flush wait_for_room mark_stream",
    "Perplexity": "name case settings",
    "Profile": "nbytes load save",
    "QuestionAnswering": f"name {_TASK}",
    "Rope": "end",
    "Ruler": "name settings",
    "Runs": "of",
    "Store": "put get lookup plan prepare protect flush wait_for_room close stats collector",
    "Task": _TASK,
    "Tier": "sizes get put delete scan persistent remote repair close get_into usage protected_room protect unprotect "
    "are_protected evicts expire bundles",
}
_WIDTH = 100


def public_names() -> Iterator[tuple[str, str, Any]]:
    for name, chosen in MODULES.items():
        module = import_module(name)
        yield from ((name, public, getattr(module, public)) for public in chosen or module.__all__)


def _definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _call(name: str, parameters: list[str], returns: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){returns}"
    return line if len(line) <= _WIDTH else f"{name}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){returns}"


def _signature(name: str, function: Any) -> str:
    """With the annotations as the source spells them, and the defaults' values."""
    node, parameters = _definition(function), []
    spelt = {arg.arg: ast.unparse(arg.annotation) for arg in ast.walk(node.args) if getattr(arg, "annotation", None)}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        if parameter.name in spelt:
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            parameters.append(f"{stars}{parameter.name}: {spelt[parameter.name]}{default}")
    return _call(name, parameters, "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}")


def _entry(signature: str, thing: Any) -> str:
    signature = re.sub(r"field\(default=(\w+).*?\)", r"\1", signature.replace("field(default_factory=dict)", "{}"))
    return "\n\n".join(filter(None, [f"```py\n{signature}\n```", inspect.cleandoc(thing.__doc__ or "")]))


def _class(name: str, kind: type) -> Iterator[str]:
    body = _definition(kind).body
    own = any(getattr(node, "name", "") == "__init__" for node in body)
    fields = {ast.unparse(node.target): ast.unparse(node) for node in body if isinstance(node, ast.AnnAssign)}
    is_record = not own and set(fields) <= set(inspect.signature(kind).parameters) and fields
    if own and name != "Profile":  # which is only ever loaded or calibrated
        yield _entry(_signature(name, kind.__init__), kind)
    else:
        yield _entry(_call(name, list(fields.values())) if is_record else name, kind)
    attributes = []
    for member in MEMBERS.get(name, "").split():
        value = inspect.getattr_static(kind, member)
        if inspect.isroutine(getattr(kind, member)) and callable(getattr(kind, member)):
            yield _entry(_signature(f"{name}.{member}", getattr(kind, member)), getattr(kind, member))
        elif not (is_record and member in fields):
            told = " ".join((value.__doc__ or "").split()) if isinstance(value, property) else ""
            attributes.append(f"`{member}`" + (f" ({told.rstrip('.')})" if told else ""))
    if attributes:
        yield f"It {'also ' * bool(is_record)}has {', '.join(attributes)}."


def _blocks() -> Iterator[str]:
    module, errors = None, []
    for place, name, thing in public_names():
        if inspect.isclass(thing) and issubclass(thing, Exception):
            errors.append(f"| `{name}` | {thing.__doc__} |")
            continue
        if module != (module := place):
            yield f"## `{module}`"
        yield f"### `{name}`"
        if inspect.isclass(thing):
            yield from _class(name, thing)
        else:
            yield _entry(_signature(name, thing), thing) if callable(thing) else f"`{thing!r}`"
    yield "## Errors"
    yield "\n".join(["| In `kvcompress` | Its cause |", "| --- | --- |", *errors])


def page() -> str:
    text = PAGE.read_text()
    return text.partition(BEGIN)[0] + BEGIN + "\n" + "\n\n".join(_blocks()) + "\n\n" + END + text.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(page())
