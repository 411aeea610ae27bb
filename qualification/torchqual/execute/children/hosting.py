"""A child as a pytest session of its own, which sets up one test's fixtures and runs the phase in its place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from torchqual._util.devices import seed_everything
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.processes import HOST
from torchqual.declare.declaration import Declaration
from torchqual.declare.fixtures import with_fixtures
from torchqual.execute.job import Host, Job

# Options of the user's run that would select other tests, or write where the parent does.
OVERRIDES: dict[str, object] = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "lf": False,
    "stepwise": False,
    "usepdb": False,
    "trace": False,
    "dist": "no",
    "numprocesses": None,
    "tx": [],
    "xmlpath": None,
    "htmlpath": None,
    "log_file": None,
    "pyargs": False,
}


def hosted(
    job: Job, host: Host, folder: Path, prepare: Callable[[], None], run: Callable[[type[Declaration]], None]
) -> None:
    """`prepare` comes before the fixtures, so that they can change what it sets. Raises what a fixture raises."""
    folder.mkdir(exist_ok=True)
    session = _Session(host, job.options, folder, prepare, run)
    arguments = [*host.arguments, "--capture=no", "-qq", f"-ocache_dir={folder / 'pytest-cache'}"]
    status = pytest.main(arguments, plugins=[session])
    if session.error:
        raise session.error
    if not session.ran:
        raise DeclarationError(
            f"a second pytest session did not collect {host.test} (exit status {int(status)}), so its fixtures cannot "
            "reach the build; give its parameters the same ids in every process"
        )


@dataclass(eq=False)
class _Session:
    host: Host
    options: Mapping[str, object]
    folder: Path
    prepare: Callable[[], None]
    run: Callable[[type[Declaration]], None]
    ran: bool = False
    error: BaseException | None = None
    __name__ = HOST

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        options = vars(config.option)
        options.update({name: value for name, value in OVERRIDES.items() if name in options})
        options["basetemp"] = str(self.folder / "pytest-tmp")
        config.args = [self.host.node]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """No test is reported, so no plugin counts or times one."""
        for item in session.items:
            if isinstance(item, pytest.Function) and item.name == self.host.test:
                self.ran = True
                self._host(item)
        return True

    def _host(self, item: pytest.Function) -> None:
        try:
            self.prepare()
            seed_everything()
            try:
                item.ihook.pytest_runtest_setup(item=item)
            except (Exception, pytest.fail.Exception) as error:
                raise DeclarationError(fixture_fault(error)) from error
            request: Any = item.funcargs["_torchqual_request"]
            self.run(declaration_of(request))
        except (Exception, pytest.skip.Exception) as error:
            self.error = error
        finally:
            item.ihook.pytest_runtest_teardown(item=item, nextitem=None)


def fixture_fault(error: BaseException) -> str:
    if isinstance(error, pytest.FixtureLookupError):
        return f"there is no fixture or parameter {error.argname!r}"
    return f"a fixture raised {first_line(error)}"


def declaration_of(request: pytest.FixtureRequest) -> type[Declaration]:
    """The class of the test that is running, with that test's fixtures."""

    def value_of(name: str) -> Any:
        try:
            return request.getfixturevalue(name)
        except pytest.FixtureLookupError:
            raise DeclarationError(f"`run` takes `{name}`, which is neither in this input nor a fixture") from None

    return with_fixtures(request.cls, value_of, vars(request.instance))
