"""The pytest plugin. Until a Qualification is collected it imports no torch and writes nothing."""

import os
import shutil
import sys
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from torchqual._util.processes import HOST
from torchqual._util.processes.janitor import start_janitor
from torchqual.findings import Status
from torchqual.plugin import earlier, hookspecs
from torchqual.plugin.recorder import RECORDER, Recorder
from torchqual.plugin.settings import COLLECTED, ENDING, SETTINGS, Ending, Settings, add_options

# The last is the ready suite's, whose conftest.py is not even found when pytest is misled.
PATH_OPTIONS = (
    "--qualify-baseline",
    "--qualify-cache",
    "--qualify-failures",
    "--qualify-report",
    "--qualify-snapshot",
    "--clip",
)
INFORMING = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow")
"""Options with which nothing is run."""
LAST = pytest.StashKey[ExitStack]()
"""Closed after the clean-ups of pytest's own plugins."""


def _is_qualification(obj: object) -> bool:
    module = sys.modules.get("torchqual.plugin.qualification")
    return module is not None and isinstance(obj, type) and issubclass(obj, module.Qualification)


def _collected(config: pytest.Config) -> bool:
    return COLLECTED in config.stash and not config.pluginmanager.has_plugin(HOST)


def _exists_outside(folder: Path, text: str) -> bool:
    path = Path(os.path.abspath(folder / text))
    return os.path.exists(path) and not path.is_relative_to(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_work(work: Path) -> None:
    """Folder by folder, side by side: each tuned variant's cache holds thousands of files."""
    with ThreadPoolExecutor() as threads:
        for folder in work.glob("*"):
            threads.submit(shutil.rmtree, folder, ignore_errors=True)
    shutil.rmtree(work, ignore_errors=True)


def _keep_out_of_git(failures: Path, config: pytest.Config) -> None:
    """It holds weights and inputs. A folder that the user named is theirs to look after."""
    if failures.is_dir() and config.option.qualify_failures is None:
        with suppress(OSError):
            (failures / ".gitignore").write_text("*\n")


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    # This is the only hook that runs before the command line can be refused.
    if (config := pluginmanager.get_plugin("pytestconfig")) and not pluginmanager.has_plugin(HOST):
        config.add_cleanup(config.stash.setdefault(LAST, ExitStack()).close)
        config.add_cleanup(lambda: earlier.replace_unless_accounted_for(config))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    paths = early_config.known_args_namespace.file_or_dir
    for flag, value in pairwise(args):
        if flag in PATH_OPTIONS and value in paths:
            paths.remove(value)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest picks its root and settings before it knows our options, and takes their paths for those of tests.

    So where `--qualify-cache DIR` has led it out of the project, it starts again with `--qualify-cache=DIR`.
    """
    here, given = config.invocation_params.dir, list(map(str, config.invocation_params.args))
    args: list[str] = []
    for arg in given:
        if args and args[-1] in PATH_OPTIONS and _exists_outside(here, arg):
            args[-1] += f"={arg}"
        else:
            args.append(arg)
    if args != given or any(config.getoption(name, False) for name in INFORMING):
        config.stash[earlier.ACCOUNTED_FOR] = True
    return None if args == given else pytest.main(args, list(config.invocation_params.plugins or ()))


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(HOST):
        return
    config.stash[SETTINGS] = settings = Settings.read(config)
    if settings.worker is None:
        config.add_cleanup(lambda: _remove_work(settings.work))
        # pytest-benchmark, which comes with us, makes this folder in every run.
        if not (storage := Path(".benchmarks").absolute()).exists():
            config.add_cleanup(lambda: _remove_if_empty(storage))
        if not any(config.getoption(name, False) for name in INFORMING):
            config.stash[RECORDER] = recorder = Recorder(config)
            config.pluginmanager.register(recorder, "torchqual-recorder")
            config.add_cleanup(lambda: _keep_out_of_git(settings.failures, config))
    else:
        config.stash[earlier.ACCOUNTED_FOR] = True


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """The workers make the scratch space, but this process outlives them."""
    config.add_cleanup(start_janitor(config.stash[SETTINGS].work))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    settings = node.config.stash[SETTINGS]
    node.workerinput.update(torchqual_work=str(settings.work))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> Any:
    if not _is_qualification(obj):
        return None
    from torchqual.plugin.collect import QualificationClass, mistakes

    is_base = obj.variants is None and not any(mistakes(obj))
    return [] if is_base else QualificationClass.from_parent(collector, name=name)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _is_qualification(metafunc.cls) and "variant" in metafunc.fixturenames:
        from torchqual.plugin.collect import variant_names

        metafunc.parametrize("variant", variant_names(metafunc.cls), scope="class")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _collected(config) and (shard := config.stash[SETTINGS].shard):
        from torchqual.plugin.collect import outside_shard

        dropped = outside_shard(config, items, *shard)
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)  # under pytest-xdist, the plan must be on disk before the controller hears from us
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if _collected(config) and not config.option.collectonly:
        from torchqual.plugin.run import Run

        Run.of(config).plan(session.items)
        if RECORDER in config.stash:
            config.stash[RECORDER].begin(others_selected=bool(session.items))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    stopping = session.testsfailed and not config.option.continue_on_collection_errors
    if RECORDER in config.stash and _collected(config) and not stopping:
        from torchqual._util.devices import frozen_heap
        from torchqual.plugin.run import Run

        with Run.of(config).building(session.items) as config.stash[RECORDER].jobs:
            config.stash[LAST].enter_context(frozen_heap())  # pytest too collects garbage as it ends
            return (yield)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if not _collected(item.config):
        return (yield)
    from torchqual.plugin.run import Run

    with Run.of(item.config).running(item):
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and ENDING not in item.stash and _left_out_by_benchmark_plugin(item):
        item.stash[ENDING] = Ending(Status.DESELECTED, [], [], "")
    if report.failed and call.when != "call" and call.excinfo and ENDING not in item.stash and _collected(item.config):
        from torchqual.execute.children.hosting import fixture_fault
        from torchqual.plugin.collect import check_of

        if check_of(item):  # which says nothing about the variant
            item.stash[ENDING] = Ending(Status.INCOMPLETE, [fixture_fault(call.excinfo.value)], [], "")
    if ENDING in item.stash:
        report.__dict__["torchqual"] = item.stash[ENDING].pack()  # extra attributes travel from pytest-xdist's workers
        del item.stash[ENDING]
    return report


def _left_out_by_benchmark_plugin(item: pytest.Item) -> bool:
    """pytest-benchmark's --benchmark-skip and --benchmark-only select by skipping."""
    uses_it = "benchmark" in getattr(item, "fixturenames", ())
    return _collected(item.config) and bool(
        item.config.getoption("benchmark_skip" if uses_it else "benchmark_only", False)
    )
