"""How the page is served. test_page_in_browser.py uses it."""

import re

from tests.servers import ROOT

FILES = sorted(path.name for path in (ROOT / "sglang_drama3" / "api" / "page").iterdir())


def test_the_page_and_its_files_need_no_key(start):
    client = start(api_key="secret").client
    page = client.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert client.head("/").status_code == 200
    for name in set(FILES) - {"index.html"}:
        assert client.get(f"/page/{name}").status_code == 200
    assert client.get("/page/main.js").headers["content-type"].startswith("text/javascript")
    assert client.get("/page/none.js").status_code == 404
    assert client.get("/v1/models").status_code == 401


def test_a_setting_turns_it_off(start):
    client = start(page=False).client
    assert client.get("/").status_code == client.get("/page/main.js").status_code == 404


def test_no_script_writes_markup(scripted):
    for name in FILES:
        if name.endswith(".js"):
            source = scripted.client.get(f"/page/{name}").text
            assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", source)
