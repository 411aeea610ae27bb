"""Qualifies the examples of docs/examples.md as they stand there. Further arguments go to pytest."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "examples.md"


def examples() -> dict[str, str]:
    """The source of each, by the name of its last class."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return {re.findall(r"(?m)^class (\w+)", block)[-1]: block for block in blocks}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        for name, source in examples().items():
            Path(folder, f"test_{name.lower()}.py").write_text(source)
        report = Path("reports", "examples").resolve()
        options = ["-m", "not benchmark", "--qualify-strict", f"--qualify-report={report}", *sys.argv[1:]]
        return subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
