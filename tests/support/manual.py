"""The examples in the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def example(page, name):
    """The block that defines this class. Dynamo's eager back end stands in for Inductor, which other tests cover."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return next(block for block in blocks if f"class {name}(" in block).replace(
        "inductor()", 'inductor(backend="eager")'
    )
