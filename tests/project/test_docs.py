"""Every Python block of the README and the manual runs."""

import re
import textwrap
from pathlib import Path

import pytest
from processes import run_together

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def program_of(page):
    """Join a page's blocks, each on its own lines, so that a traceback's numbers fit the page."""
    program = ""
    for block in BLOCK.finditer(page):
        program += "\n" * (page.count("\n", 0, block.start(1)) - program.count("\n"))
        program += textwrap.dedent(block[1])
    return program


PROGRAMS = {
    path.relative_to(ROOT).as_posix(): program
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (program := program_of(path.read_text(encoding="utf-8")))
}


def test_blocks_keep_their_line_numbers():
    page = "```python\na = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  b = a\n  ```\n"
    assert program_of(page).splitlines() == ["", "a = 1", *[""] * 6, "b = a"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PROGRAMS)
def test_page_runs(page, tmp_path):
    script = tmp_path / f"{Path(page).stem}_page.py"
    script.write_text(PROGRAMS[page], encoding="utf-8")
    run_together(tmp_path, [script])
