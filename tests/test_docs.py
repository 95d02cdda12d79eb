import ast
import re
import shlex
from importlib.util import find_spec

import pytest

from tests.support import ROOT
from tests.support.commands import beside_python, run

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(
        code, id=f"{page.stem}-{number}", marks=[] if page.parent == ROOT else pytest.mark.manual
    )
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_by_the_command_on_its_first_line(tmp_path, code):
    if "import torch" in code and find_spec("torch") is None:
        pytest.skip("needs torch")
    program, *arguments = shlex.split(code.partition("\n")[0].removeprefix("# "))
    (tmp_path / arguments[-1]).write_text(code)
    finished = run(beside_python(program), *arguments, cwd=tmp_path)
    assert finished.returncode == 0 and "Traceback" not in finished.stderr, finished.stderr


def test_every_message_on_the_errors_page_is_in_the_source():
    sources = [
        file for folder in ("protos", "server", "worker") for file in (ROOT / folder).rglob("*.py")
    ]
    nodes = (node for file in sources for node in ast.walk(ast.parse(file.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    messages = (ROOT / "docs/errors.md").read_text().partition("\n## ")[2]
    cells = re.findall(r"^\| (`.*?) \|", messages, re.MULTILINE)
    pieces = [p for cell in cells for quote in cell.split("`")[1::2] for p in quote.split(" … ")]
    assert len(pieces) > 40 and [piece for piece in pieces if piece not in strings] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            # GitHub makes an anchor by dropping punctuation and turning spaces into hyphens.
            words = [re.sub(r"[^\w -]", "", heading) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]
