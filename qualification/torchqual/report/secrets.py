"""Keeps tokens and passwords out of a report, which people send round."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torchqual.report.model import Report

HIDDEN = "[hidden]"
LEAST_LENGTH = 8
"""A shorter secret is hidden only beside its name, since it may well be an ordinary word."""

_WORDS = "token|secret|password|passwd|passphrase|credentials?|auth|authorization|apikey|key|cookie|signature|sig"
_NAME = re.compile(rf"(?:^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(?:{_WORDS})(?:$|[\W_]|(?-i:(?=[A-Z][a-z])))", re.IGNORECASE)
_JOINED = re.compile(r"secret|passw(?:or)?d|(?:token|(?:api|access|private|auth)key)(?![a-z])", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=(?=([^\s&]+))")
_SHAPES = re.compile(r"(?<=://)[^/\s@]+(?=@)|\b(?:hf_|gh[pousr]_|github_pat_|sk-)[\w-]{20,}")


class Secrets:
    """The text under any name such as `hf_token` or `apiKey`, in these options and in the environment."""

    def __init__(self, *options: Mapping[str, Any]) -> None:
        found = {text for each in (*options, os.environ) for text in _secret_texts(each, named=False)}
        # An environment's paths, as in SSH_AUTH_SOCK, say where a secret is, and are none.
        self._values = sorted(
            (text for text in found if len(text) >= LEAST_LENGTH and not os.path.exists(text)), key=len, reverse=True
        )

    def hide(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        for name, value in _ASSIGNMENT.findall(text):
            value = value.strip("'\"")
            if _is_secret_name(name) and value and not value.isdecimal() and not value.startswith(HIDDEN):
                text = re.sub(rf"({re.escape(name)}=['\"]*){re.escape(value)}", rf"\1{HIDDEN}", text)
        return _SHAPES.sub(HIDDEN, text)

    def hide_in(self, data: Any, *, named: bool = False) -> Any:
        """In plain data. `named` is whether it stands under the name of a secret."""
        if isinstance(data, str):
            return HIDDEN if named and data else self.hide(data)
        if isinstance(data, Mapping):
            return {key: self.hide_in(value, named=named or _is_secret_name(key)) for key, value in data.items()}
        return [self.hide_in(value, named=named) for value in data] if isinstance(data, list | tuple) else data

    def hide_in_report(self, report: Report) -> None:
        """Wherever users' options, commands and messages end up."""
        report.reasons = self.hide_in(report.reasons)
        for run in report.runs:
            run.options, run.command, run.problems = self.hide_in([run.options, run.command, run.problems])
            run.environment.variables = self.hide_in(run.environment.variables)
        for result in report.results:
            texts = [result.reason, result.rerun, result.settings, result.notes]
            result.reason, result.rerun, result.settings, result.notes = self.hide_in(texts)
            result.about = self.hide_in(result.about)
            if found := result.slowdowns:  # a guard quotes the arguments that it tests
                for slowdown in (*found.graph_breaks, *found.recompiles, *found.cuda_graphs):
                    slowdown.reason = self.hide(slowdown.reason)
            result.caveats = [replace(caveat, text=self.hide(caveat.text)) for caveat in result.caveats]
            for check in result.checks:
                check.messages = self.hide_in(check.messages)


def _is_secret_name(name: object) -> bool:
    return bool(_NAME.search(str(name)) or _JOINED.search(str(name)))


def _secret_texts(data: Any, *, named: bool) -> Iterator[str]:
    if isinstance(data, str) and named:
        yield data
    elif isinstance(data, Mapping):
        for key, value in data.items():
            yield from _secret_texts(value, named=named or _is_secret_name(key))
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _secret_texts(value, named=named)
