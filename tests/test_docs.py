"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiered
from tiered import testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```$", text_of(page), re.M | re.S)


def code_of(page):
    return "\n".join(blocks_of(page))


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", text_of(page), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.M)
    headings = [re.sub(r"\]\(.*?\)", "", heading) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_python(folder, *arguments):
    run = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def run_in_a_new_django_project(folder, files, code):
    run_python(folder, "-m", "django", "startproject", "mysite", ".")
    run_python(folder, "manage.py", "startapp", "shop")
    for name, block in files:
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write(block)
    run_python(folder, "manage.py", "makemigrations")
    run_python(folder, "manage.py", "migrate")
    run_python(folder, "manage.py", "shell", "--command", code)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_runs(page, server, tmp_path):
    # A loaded machine must not look like an outage to pages that count loads.
    patient = r'(Cache\("redis://[^"]*")(?!.*redis_timeout)'
    files, code = [], ""
    for given in blocks_of(page):
        block = re.sub(patient, r"\1, redis_timeout=10", given)
        block = block.replace("redis://localhost:6379/0", server.url)
        assert "localhost:6379" not in block
        if named := re.match(r"# (\w+/\w+\.py)\n", block):
            files.append((named[1], block))
        else:
            code += f"{block}\n"
    if files:
        run_in_a_new_django_project(tmp_path, files, code)
    else:
        (tmp_path / "page.py").write_text(code, encoding="utf-8")
        run_python(tmp_path, "page.py")


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        # The reference's anchors exist only in the site, whose build checks them.
        assert not anchor or anchor.startswith("tiered.") or anchor in anchors_of(target), link


def test_the_site_lists_every_page():
    listed = text_of(ROOT / "zensical.toml")
    assert [page.name for page in PAGES[1:] if f'"docs/{page.name}"' not in listed] == []


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (.*)$", "".join(map(text_of, PAGES)), re.M))
    public = {f"{each.__name__}.{name}" for each in (tiered, testing) for name in each.__all__}
    assert public - listed == set()


@pytest.mark.parametrize("owner", [tiered.Cache, tiered.Namespace])
def test_every_call_has_a_docstring(owner):
    """The reference leaves out those that have none."""
    public = [name for name in dir(owner) if not name.startswith("_")]
    assert [name for name in public if not getattr(owner, name).__doc__] == []


def test_the_readme_lists_every_page():
    listed = text_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in listed] == []
