"""The self-contained page, in a real browser."""

import math
import re
import shutil

import pytest
import reports

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")

THREE_FAULTS = """
    class Block(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index, self.norm, self.mlp = index, nn.LayerNorm(4), nn.Linear(4, 4)
        def forward(self, x):
            h = self.mlp(self.norm(x))
            if self.index == 3:
                h = h.detach()
            if self.index == 12:
                h = h.data
            if self.index == 21:
                h = h.round()
            return x + h
    model = nn.Sequential(*map(Block, range(24)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(3, 4)).square().sum().backward()
"""
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("#graph text")]
    .filter((text) => text.textContent.trim())
    .map((text) => text.getAttribute("font-size") * text.getScreenCTM().a))"""


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, tmp_path):
    """Open a diagnosis. It may ask nothing of the network, and may log nothing."""
    page, path = browser.new_page(), tmp_path / "report.html"
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", problems.append)
    page.on("console", problems.append)

    def visit_(diagnosis, width=1366):
        page.set_viewport_size({"width": width, "height": 768})
        page.goto(diagnosis.render(path).as_uri())
        return page

    yield visit_
    page.close()
    assert (requests, problems) == ([path.as_uri()], [])


def in_view(page):
    """The findings whose boxes lie wholly in the graph's pane, and on the screen."""
    pane, seen = page.locator("#graph").bounding_box(), []
    assert pane["y"] + pane["height"] <= page.viewport_size["height"]
    for number in (1, 2, 3):
        box = page.locator(f".node.at{number}").bounding_box()
        axes = (("x", "width"), ("y", "height"))
        if all(0 <= box[at] - pane[at] <= pane[size] - box[size] for at, size in axes):
            seen.append(number)
    return seen


def view(page):
    return [float(each) for each in page.locator("#graph svg").get_attribute("viewBox").split()]


def chosen(page):
    return [row.get_attribute("data-finding") for row in page.locator("tr.chosen").all()]


@pytest.mark.parametrize("width", [1366, 800])
def test_it_opens_on_the_fault_and_follows_the_choice(run, visit, width):
    page = visit(run(THREE_FAULTS).trace, width)
    assert (in_view(page), page.evaluate(SMALLEST_TEXT) >= 11) == ([1], True)
    for number in (3, 2):
        page.click(f"tr[data-finding='{number}']")
        assert (in_view(page), page.evaluate(SMALLEST_TEXT) >= 11) == ([number], True)
        assert page.locator(f".at{number}.faded").count() == 0 < page.locator(".faded").count()
    for go_back in (lambda: page.keyboard.press("Escape"), lambda: page.click("#fit")):
        go_back()
        assert (in_view(page), chosen(page), page.locator(".faded").count()) == ([1, 2, 3], [], 0)
        page.click(".node.at3")
        assert chosen(page) == ["3"]


def test_the_keyboard_and_the_mouse_both_steer(run, visit):
    page = visit(run(THREE_FAULTS).trace)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert (chosen(page), in_view(page)) == (["2"], [2])
    left, top, width, _ = view(page)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    assert (view(page)[0] < left, view(page)[1] > top) == (True, True)
    page.keyboard.press("+")
    assert view(page)[2] < width
    page.click("#out")
    assert view(page)[2] == pytest.approx(width)

    before = view(page)
    page.locator("#graph").hover()
    page.mouse.down()
    page.mouse.move(1200, 100)
    page.mouse.up()
    assert (view(page)[1] > before[1], chosen(page)) == (True, ["2"])

    page.locator(".node.at3").focus()
    page.keyboard.press("Enter")
    assert chosen(page) == ["3"]
    titles = page.locator("#graph title").all_text_contents()
    assert any(title.endswith("the gradient flows back") for title in titles)
    assert not [title for title in titles if re.search(r"\b(n|input|finding)\d", title)]


def test_the_smallest_gradients_are_found_by_filter_and_sort(visit):
    page = visit(reports.stack([0.5, 3e-9, 20.0, math.nan, 1e-10, *[1.0] * 95]))
    table = page.locator("#parameters")
    names = table.locator("tbody tr:visible td:first-child")
    assert (page.title(), names.count()) == ("train.py - graphscope", 200)
    assert table.bounding_box()["height"] < 768
    assert page.locator("#plots svg").count() == 4
    table.get_by_label("Filter").fill("MLP")
    table.get_by_role("button", name="norm").press("Enter")
    assert names.all_text_contents()[:3] == [f"blocks.{n}.mlp.weight" for n in (4, 1, 0)]
    table.get_by_role("button", name="norm").click()
    assert names.all_text_contents()[:2] == [f"blocks.{n}.mlp.weight" for n in (3, 2)]
    assert names.count() == 100


def test_every_parameter_that_suffers_can_be_read(visit):
    names = [f"{letter}.weight" for letter in "abcdefghijkl"]
    rows = (
        reports.fed("head.weight"),
        *(reports.missing_grad(name, "never called") for name in names),
    )
    page = visit(reports.diagnosis(findings=(reports.finding(parameters=names),), parameters=rows))
    assert ", ".join(names) in page.locator("div[data-finding='1']").inner_text()
