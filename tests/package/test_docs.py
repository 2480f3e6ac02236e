"""The Python in the README and the docs runs, and what they name or link to exists."""

import re

import pytest
from support.pages import ROOT, code_of, names_defined_in

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page):
    names_defined_in(page)


def found_in_pages(pattern):
    found = [(page, match) for page in PAGES for match in re.findall(pattern, page.read_text())]
    assert found
    return found


def anchors_of(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {*names, *(f"{name}-{n}" for name in names for n in range(1, names.count(name)))}


def test_links_lead_to_files_and_headings():
    def leads_somewhere(page, file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = found_in_pages(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, *link)] == []


def test_the_paths_that_pages_name_exist():
    """A page may leave out the leading folders."""
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.*"), *ROOT.glob("examples/*")]
    known = {str(path) for file in files for path in (file, *file.parents)}

    def exists(name):
        return any(path.endswith("/" + name.rstrip("/")) for path in known)

    names = found_in_pages(r"(?:`|python |pytest )([\w/]+\.(?:py|sh))\b")
    names += found_in_pages(r"`(\w[\w/]*/\w*)`")
    assert [(page.name, name) for page, name in names if not exists(name)] == []
