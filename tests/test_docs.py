"""The manual stays true: its links and paths exist, its generated pages are current, and its examples run."""

import ast
import json
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

import jaxserve
from docs.generate import PAGES as GENERATED
from jaxserve.bench.figures import __main__ as figures
from jaxserve.bench.figures import speed
from tests.engines import REAL_MODEL, TINY, flags

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *MANUAL]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each relative link, as its file and its anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {target for target, _ in links(ROOT / "README.md")}


def test_every_source_path_and_module_that_the_manual_names_exists():
    missing = []
    for page in PAGES:
        paths = re.findall(r"`((?:[\w-]+/)*\w+\.(?:py|h|cc)|(?:\w+/)+|deploy/[\w./]+)`", prose(page))
        missing += [path for path in paths if not (ROOT / path).exists() and not (ROOT / "jaxserve" / path).exists()]
        for module in re.findall(r"python -m ((?:jaxserve|tests)[\w.]*)", page.read_text()):
            path = ROOT / module.replace(".", "/")
            if not path.with_suffix(".py").exists() and not (path / "__main__.py").exists():
                missing.append(module)
    assert not missing, "\n".join(missing)


def test_every_page_that_the_source_names_exists():
    sources = [*ROOT.glob("jaxserve/**/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    named = {page for source in sources for page in re.findall(r"(?<!/)docs/[\w/-]+\.md", source.read_text())}
    assert {page for page in named if not (ROOT / page).exists()} == set()


@pytest.mark.parametrize("page", GENERATED, ids=lambda page: page.name)
def test_a_generated_page_is_as_the_code_has_it(page):
    assert page.read_text() == GENERATED[page](), "Run python docs/generate.py."


def is_run_elsewhere(code):
    """Other tests run the released programs and examples/. A block may be one of the first, or quote the second."""
    for program in ROOT.glob("tests/released/programs/*.py"):
        if ast.dump(ast.parse(program.read_text())) == ast.dump(ast.parse(code)):
            return True
    lines = {line.strip() for line in code.splitlines()}
    examples = (example.read_text().splitlines() for example in ROOT.glob("examples/*.py"))
    return any(lines <= {line.strip() for line in example} for example in examples)


def examples_to_run():
    for page in PAGES:
        for language, code in FENCE.findall(page.read_text()):
            if language == "python" and not is_run_elsewhere(code):
                yield pytest.param(code, id=page.stem)


@pytest.mark.parametrize("code", list(examples_to_run()))
def test_a_python_example_runs(code, quick_cores, tiny_model, tiny_reference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(jaxserve), "LLM", partial(jaxserve.LLM, **TINY, seed=0))
    if "./sql-adapter" in code:
        from tests.adapters import save_adapter

        save_adapter(tiny_reference.model, tmp_path / "sql-adapter")
    names = {"__name__": "__main__"}
    try:
        exec(code.replace(REAL_MODEL, tiny_model), names)
    finally:
        if "llm" in names:
            names["llm"].shutdown()
    assert capsys.readouterr().out.strip()


def test_the_readmes_headline_figures_are_the_tables():
    rows = re.findall(
        r"^\| `speed` .*\| ([\d,]+) tokens/s; llama.cpp ([\d,]+);", figures.PAGE.read_text(), re.MULTILINE
    )
    assert len(rows) == 3, "Measure speed with --peer llama.cpp=COMMAND."
    ours, theirs = (" | ".join(column) for column in zip(*rows, strict=True))
    assert f"| jaxserve, over HTTP | {ours} |\n| llama.cpp | {theirs} |" in (ROOT / "README.md").read_text()


def test_a_command_measures_each_figure_of_the_table():
    named = set(re.findall(r"^\| `(\w+)` \|", figures.PAGE.read_text(), re.MULTILINE))
    assert set(figures.QUICK) <= named <= set(figures.FIGURES)


def test_writing_figures_replaces_their_rows_and_no_others(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(f"Top\n\n{figures.HEADER}| `swap` | A | 1 |\n| `swap` | B | 2 |\n| `host` | C | 3 |\n\nEnd\n")
    monkeypatch.setattr(figures, "PAGE", page)
    monkeypatch.setitem(figures.FIGURES, "swap", lambda _: {"A": "4"})
    monkeypatch.setitem(figures.FIGURES, "experts", lambda _: {"D": "5"})
    figures.main(["experts", "swap", "--write"])
    rows = "| `swap` | A | 4 |\n| `host` | C | 3 |\n| `experts` | D | 5 |\n"
    assert page.read_text() == f"Top\n\n{figures.HEADER}{rows}\nEnd\n"


def test_figures_of_another_model_are_not_written(capsys):
    with pytest.raises(SystemExit):
        figures.main(["swap", "--write", "--model", "another"])
    assert "the default model" in capsys.readouterr().err


def test_speed_is_measured_beside_a_peer(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(speed, "WORKLOADS", {"single": speed.Workload("Short", 2, 1, 20, 4)})
    peer = shlex.join(["echo", json.dumps({"single": 1234})])
    figures.main(["speed", "--model", tiny_model, "--peer", f"other={peer}", *flags(TINY)])
    row = capsys.readouterr().out.removeprefix(figures.HEADER)
    assert re.fullmatch(r"\| `speed` \| Short \| [\d,]+ tokens/s; other 1,234; ratio [\d.]+ \|\n", row)
