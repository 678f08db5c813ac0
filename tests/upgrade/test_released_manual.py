"""The programs in the manual of the last release run on today's code."""

from concurrent.futures import ThreadPoolExecutor

import test_docs
from test_docs import code_of

from tiered._rig import RedisServer


def test_its_programs_still_run(released, release, tmp_path):
    root = released(release)
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    programs = [page for page in pages if code_of(page)]
    assert len(programs) == 16

    def run(page):
        (folder := tmp_path / page.stem).mkdir()
        with RedisServer() as server:
            test_docs.test_the_code_runs(page, server, folder)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, programs))
