"""Run every code block of the manual, page by page, in an empty folder.

`python` blocks share one namespace, `sh` blocks hold `taskscope` commands, and a block with `title="name"` is saved
under that name for the blocks after it.
"""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def runnable_blocks(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, title, code) for language, title, code in blocks if title or language in ("python", "sh")]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, title, code in runnable_blocks(page):
        if title:
            Path(title).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for words in filter(None, (shlex.split(line, True) for line in code.replace("\\\n", " ").splitlines())):
                assert words[0] == "taskscope"
                finished = cli(*words[1:])
                assert finished.code == 0, f"{shlex.join(words)}: {finished.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "api.py"))["page"]()
    assert written == (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), "Run python docs/api.py"
