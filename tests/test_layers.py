"""Imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE = {"_model", "_expr", "_wire", "_version"}
PLUMBING = BASE | {"_config", "_system"}
CLIENT = PLUMBING | {"_client"}
JOBS = CLIENT | {"_jobs", "_jobs.wrapper"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, BASE),
    **dict.fromkeys(("_core", "_config", "_system"), BASE),
    "_jobs.wrapper": set(),
    "_chooser": PLUMBING | {"_core"},
    "_client": PLUMBING,
    "schedload_agent": PLUMBING | {"_jobs.wrapper"},
    "_local": CLIENT | {"_chooser", "schedload_agent"},
    **dict.fromkeys(("_jobs", "_tools"), JOBS),
    "_views": JOBS | {"_local"},
    **dict.fromkeys(("_library", "_cli", "_rtop", "_web"), JOBS | {"_views"}),
    "dask": JOBS | {"_library"},
    "_setup": JOBS | {"_chooser", "_views", "_cli", "_web", "schedload_agent"},
    "schedload": CLIENT | {"_library"},
}
SEARCHING = {"startswith", "endswith", "partition", "split", "replace", "removeprefix", "find"}
# These only convert a time that they are given.
PURE = {"time.gmtime", "time.strftime"}
NO_INPUT_OR_CLOCK = {
    "os",
    "sys",
    "time",
    "datetime",
    "socket",
    "trio",
    "logging",
    "pathlib",
    "random",
}


def module_name(path, top):
    return ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    module_name(path, package.parent): path
    for package in (ROOT / "schedload", ROOT / "agents" / "schedload_agent")
    for path in package.rglob("*.py")
}


def imports(source):
    """Every module that it names in an import, also in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "write absolute imports"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if submodule not in PURE:
                    yield submodule if submodule in MODULES else node.module


def layer_of(module):
    name = module.removeprefix("schedload.")
    return "_jobs.wrapper" if name.startswith("_jobs.wrapper") else name.partition(".")[0]


def test_imports_are_found_wherever_they_stand():
    source = """
if TYPE_CHECKING:
    from schedload._wire import Message
def later():
    from schedload._model import units
    import schedload._version
"""
    assert set(imports(source)) == {
        "schedload._wire",
        "schedload._model.units",
        "schedload._version",
    }


def test_every_module_is_in_a_layer():
    assert {layer_of(module) for module in MODULES} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT))
def test_a_layer_imports_only_what_is_below_it(layer):
    for module, path in MODULES.items():
        if layer_of(module) != layer:
            continue
        allowed = MAY_IMPORT[layer] | {layer}
        for imported in imports(path.read_text()):
            if imported.startswith("schedload"):
                assert layer_of(imported) in allowed, f"{module} imports {imported}"
            if layer in BASE | {"_core"}:
                assert layer_of(imported) not in NO_INPUT_OR_CLOCK, f"{module} imports {imported}"


def test_no_modules_import_each_other():
    graph = {module: set(imports(path.read_text())) for module, path in MODULES.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_placement_imports_no_feature():
    inner = [
        one
        for one in MODULES
        if one.startswith(("schedload._core.placement", "schedload._core.index"))
    ]
    imported = {name for module in inner for name in imports(MODULES[module].read_text())}
    assert "schedload._core.hosts.state" in imported
    assert not [name for name in imported if ".features" in name or ".queue" in name]


def test_the_protocol_layer_waits_only_through_its_steps():
    layer = (
        "api changes failover functions history listings requests rounds rpc starting steps usage"
    )
    waits = {"sleep", "recv", "send", "sendall", "create_connection", "wrap_socket", "wait_for"}
    waits |= {"Thread", "wait"}
    for name in layer.split():
        source = MODULES[f"schedload._client.{name}"].read_text()
        assert not {"anyio", "trio", "asyncio", "select"} & set(imports(source)), name
        for node in ast.walk(ast.parse(source)):
            called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            assert called.rpartition(".")[2] not in waits or called == "steps.sleep", name


def readings_of_messages(source):
    """Where code searches, splits or compares an error's message."""

    def is_message(node):
        return re.fullmatch(r"str\((error|failure|problem)\)|.*\.args\[0\]", ast.unparse(node))

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(map(is_message, sides)) and any(type(one) is ast.Constant for one in sides):
                yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and node.attr in SEARCHING and is_message(node.value):
            yield ast.unparse(node)


def test_no_code_reads_the_message_of_an_error():
    mistakes = '"needs a token" in str(error)\nerror.args[0].replace("now", "then")\nstr(error)'
    assert len(list(readings_of_messages(mistakes))) == 2
    for module, path in MODULES.items():
        assert not list(readings_of_messages(path.read_text())), module
