"""Makes a failed check in a CPU kernel raise an exception.

Inductor's kernels throw when an index, such as a token id, is out of range. OpenMP ends the process if an exception
leaves a parallel loop. So the loop's body catches it, the work that is left is skipped, and it is thrown again
after the parallel region.
"""

import re

PARALLEL = re.compile(r"^[ \t]*#pragma omp parallel\b.*$", re.MULTILINE)
WORK_SHARING = re.compile(r"^[ \t]*#pragma omp (?:parallel )?(for|single)\b(.*)$", re.MULTILINE)
THROWS = re.compile(r"TORCH_CHECK\(|\bthrow\b")
# Strings and comments are matched only so that the braces in them are passed over.
BRACES = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|[{}]')

HEADERS = "#include <atomic>\n#include <exception>\n"
BEFORE_REGION = "{ std::atomic<bool> torchqual_failed{false}; std::exception_ptr torchqual_error;\n"
AFTER_REGION = "\nif (torchqual_error) std::rethrow_exception(torchqual_error); }"
BEFORE_BODY = " if (!torchqual_failed.load(std::memory_order_relaxed)) try {"
AFTER_BODY = "} catch (...) { if (!torchqual_failed.exchange(true)) torchqual_error = std::current_exception(); } "


def raising_safely(source: str) -> str:
    """The C++ source with every parallel region that may throw made safe. The others stay as they are."""
    pieces, done = [], 0
    for pragma in PARALLEL.finditer(source):
        if pragma.start() < done:
            continue
        end = _block(source, pragma.end())[1] + 1
        region = source[pragma.start() : end]
        if THROWS.search(region):
            pieces += [source[done : pragma.start()], BEFORE_REGION, _catching(region), AFTER_REGION]
            done = end
    return "".join([HEADERS, *pieces, source[done:]]) if pieces else source


def _catching(region: str) -> str:
    """An exception must be caught in the very iteration, or the very `single` block, that threw it."""
    bodies: list[tuple[int, int]] = []
    for pragma in WORK_SHARING.finditer(region):
        if bodies and pragma.start() < bodies[-1][1]:
            continue
        collapsed = re.search(r"collapse\((\d+)\)", pragma[2])
        opening, closing = _block(region, pragma.end())
        for _ in range(int(collapsed[1]) - 1 if collapsed else 0):  # collapsed loops allow nothing between them
            opening, closing = _block(region, opening + 1)
        bodies.append((opening, closing))
    if not bodies and "#pragma omp barrier" not in region:  # which the other threads would wait at for ever
        bodies.append(_block(region, 0))
    for opening, closing in reversed(bodies):
        region = region[: opening + 1] + BEFORE_BODY + region[opening + 1 : closing] + AFTER_BODY + region[closing:]
    return region


def _block(source: str, start: int) -> tuple[int, int]:
    """Where the first block after `start` opens and closes."""
    openings = []
    for token in BRACES.finditer(source, start):
        if token[0] == "{":
            openings.append(token.start())
        elif token[0] == "}" and len(openings) > 1:
            openings.pop()
        elif token[0] == "}" and openings:
            return openings[0], token.start()
    return start, start - 1
