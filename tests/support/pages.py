"""The Python in a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def names_defined_in(page):
    names = {}
    exec(compile(code_of(page), page, "exec"), names)
    return names
