"""The pytest plugin. Until a Qualification is collected it imports no torch and writes nothing."""

import json
import os
import shutil
import sys
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from torchqual.plugin import hookspecs
from torchqual.plugin.recorder import RECORDER, Recorder
from torchqual.plugin.settings import SETTINGS, STATUS, Settings, add_options

# The last is the ready suite's, whose conftest.py is not even found when pytest is misled.
PATH_OPTIONS = ("--qualify-baseline", "--qualify-cache", "--qualify-report", "--clip")


def _is_qualification(obj: object) -> bool:
    module = sys.modules.get("torchqual.plugin.qualification")
    return module is not None and isinstance(obj, type) and issubclass(obj, module.Qualification)


def _collected(config: pytest.Config) -> bool:
    module = sys.modules.get("torchqual.plugin.collect")
    return module is not None and module.COLLECTED in config.stash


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


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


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
    return None if args == given else pytest.main(args, list(config.invocation_params.plugins or ()))


def pytest_configure(config: pytest.Config) -> None:
    config.stash[SETTINGS] = settings = Settings.read(config)
    if settings.worker is None:
        config.add_cleanup(lambda: _remove_work(settings.work))
        # pytest-benchmark, which comes with us, makes this folder in every run.
        if not (storage := Path(".benchmarks").absolute()).exists():
            config.add_cleanup(lambda: _remove_if_empty(storage))
        if not any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan", "showfixtures")):
            config.stash[RECORDER] = recorder = Recorder(config)
            config.pluginmanager.register(recorder, "torchqual-recorder")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    settings = node.config.stash[SETTINGS]
    node.workerinput.update(torchqual_work=str(settings.work), torchqual_baseline=json.dumps(settings.baseline))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> Any:
    if not _is_qualification(obj):
        return None
    from torchqual.plugin.collect import QualificationClass

    return [] if obj.variants is None else QualificationClass.from_parent(collector, name=name)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _is_qualification(metafunc.cls) and "variant" in metafunc.fixturenames:
        from torchqual.plugin.collect import variant_names

        metafunc.parametrize("variant", variant_names(metafunc.cls), scope="class")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (shard := config.stash[SETTINGS].shard) and _collected(config):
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
        from torchqual.plugin.run import Run

        with Run.of(config).building(session.items) as config.stash[RECORDER].jobs:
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
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if STATUS in item.stash:
        report.__dict__["torchqual"] = item.stash[STATUS]  # extra attributes travel from pytest-xdist's workers
        del item.stash[STATUS]
    return report
