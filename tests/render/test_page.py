"""The self-contained page, in a real browser."""

import math
import re
import shutil
from dataclasses import replace

import pytest
import reports

from graphscope._render import explorer, layout
from graphscope._report.finding import COUNTERPART
from graphscope._report.graph import Graph, Mark, Node, Role

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")]

STACK = """
    class Block(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index, self.norm, self.mlp = index, nn.LayerNorm(4), nn.Linear(4, 4)
        def forward(self, x):
            h = self.mlp(self.norm(x))
            if BROKEN and self.index == 3:
                h = h.detach()
            if BROKEN and self.index == 12:
                h = h.data
            if BROKEN and self.index == 21:
                h = h.round()
            return x + h
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.Sequential(*map(Block, range(24))), nn.Linear(4, 1)
        def forward(self, x):
            features = self.blocks(x)
            return self.head(features)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(3, 4)).square().sum()
        loss.backward()
        optimizer.step()
"""
HEALTHY, THREE_FAULTS = (f"    BROKEN = {each}{STACK}" for each in (False, True))
GAN = """
    generator, critic = nn.Linear(4, 2), nn.Linear(2, 1)
    opt_g, opt_d = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    for _ in range(5):
        fake = generator(torch.randn(8, 4))
        opt_d.zero_grad()
        d_loss = F.softplus(critic(fake.detach())).mean()
        d_loss.backward()
        opt_d.step()
        opt_g.zero_grad()
        g_loss = F.softplus(-critic(fake)).mean()
        g_loss.backward()
        opt_g.step()
"""
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("#drawing text")]
    .map((text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a))"""


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, tmp_path):
    """Open a diagnosis. It may ask nothing of the network, and may log nothing."""
    page, path = browser.new_page(), tmp_path / "report.html"
    requests, problems = [], []
    page.set_default_timeout(10_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", problems.append)
    page.on("console", problems.append)

    def visit_(shown, section=None, width=1366):
        page.set_viewport_size({"width": width, "height": 768})
        if isinstance(shown, str):
            path.write_text(f"<meta charset=utf-8>{shown}", encoding="utf-8")
        else:
            shown.render(path)
        page.goto(path.as_uri())
        if section:
            page.locator("#tabs").get_by_text(section).click()
        return page

    yield visit_
    page.close()
    assert ({url for url in requests if not url.startswith("data:")}, problems) == (
        {path.as_uri()},
        [],
    )


def box(page, title):
    return page.locator(f'.box[aria-label="{title}"]')


def titles(page, selector=".box"):
    return page.locator(f"{selector} .title").all_text_contents()


def expect_trail(page, *names):
    expect(page.locator("#trail button")).to_have_text(["whole step", *names])


def is_in_view(page, locator):
    inner, outer = locator.bounding_box(), page.locator("#pane").bounding_box()
    axes = (("x", "width"), ("y", "height"))
    return all(0 <= inner[at] - outer[at] <= outer[size] - inner[size] for at, size in axes)


def find(page, query):
    page.fill("#search", query)
    page.keyboard.press("Enter")


def test_modules_open_and_close_by_mouse(run, visit):
    page = visit(run(HEALTHY).trace)
    expect_trail(page, "model", "blocks")
    box(page, "{0..23}").locator(".chip").nth(17).click()
    expect(page.locator("#details h2")).to_have_text("blocks.17 Block")
    box(page, "{0..23}").locator(".opener").click()
    expect_trail(page, "model", "blocks", "17")
    assert titles(page) == ["from blocks.16", "norm", "mlp", "add", "to blocks.18"]
    assert page.locator("#drawing .edge.flows").count() == 5  # one of them skips the block
    box(page, "mlp").dblclick()
    assert {"weight", "bias", "h"} <= set(titles(page))
    page.locator("#trail").get_by_text("model").click()
    assert titles(page, ".selected") == ["blocks"]
    page.click("#back")
    expect_trail(page, "model", "blocks", "17", "mlp")
    page.go_back()
    expect_trail(page, "model", "blocks", "17")


def test_modules_open_and_close_by_keyboard(run, visit):
    page = visit(run(HEALTHY).trace)
    page.locator("#pane").focus()
    for key in ("ArrowDown", "ArrowDown", "]", "]", "Enter"):
        page.keyboard.press(key)
    expect_trail(page, "model", "blocks", "2")
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    expect(page.locator("#details h2")).to_contain_text("blocks.2.norm")
    page.keyboard.press("Backspace")
    expect_trail(page, "model", "blocks")
    for key in ("]", "Enter"):
        page.keyboard.press(key)
    expect_trail(page, "model", "blocks", "3")


def test_a_box_has_details_links_and_a_path_to_the_loss(run, visit):
    page = visit(run(THREE_FAULTS).trace)
    find(page, "blocks.5.mlp")
    details = page.locator("#details")
    for words in ("train.py:8", "h = self.mlp(self.norm(x))", "[3, 4] float32", "at step 3"):
        expect(details).to_contain_text(words)
    assert details.locator(".history").count() == 2
    details.get_by_text("Path to the loss").click()
    assert titles(page, ".box:not(.faded)") == ["mlp", "add", "to blocks.6"]
    details.get_by_text("Open").click()
    box(page, "h").click()
    expect(details).to_contain_text(re.compile(r"saves.*\[3, 4\], 48 B", re.DOTALL))
    details.locator("dd").get_by_text("in blocks.5.norm").click()
    expect_trail(page, "model", "blocks", "5", "norm")


def test_search_goes_to_a_module_a_variable_a_parameter_or_a_line(run, visit):
    page = visit(run(HEALTHY).trace)
    for query, name in {
        "blocks.20": "blocks.20 Block",
        "self.blocks[2].norm": "blocks.2.norm LayerNorm",
        "loss": "loss sum",
        "features": "blocks Sequential",
        "model.head.bias": "head.bias parameter",
        "train.py:22": "head Linear",
    }.items():
        find(page, query)
        expect(page.locator("#details h2")).to_have_text(name)
        assert is_in_view(page, page.locator(".box.selected"))
    page.fill("#search", "nothing(")
    expect(page.locator("#matches")).to_have_text("No matches")


def test_colours_follow_the_measure_and_have_a_legend(run, visit):
    trace = run(HEALTHY).trace
    page = visit(trace)
    offered = page.locator("#colour option").all_text_contents()
    assert {"gradient norm", "update", "saved memory", "output size"} <= set(offered)
    page.select_option("#colour", "gradient norm")
    expect(page.locator("#legend")).to_contain_text(re.compile(r"gradient norm[\d.]"))
    shades = page.locator("#drawing .chip").evaluate_all(
        "(chips) => chips.map((c) => c.style.cssText)"
    )
    hues = [float(re.search(r"hsl\(([\d.]+)", shade)[1]) for shade in shades]
    norms = [row.norm for row in trace.layers if re.fullmatch(r"blocks\.\d+", row.name)]
    assert (hues.index(min(hues)), hues.index(max(hues))) == tuple(
        norms.index(extreme(norms)) for extreme in (max, min)
    )


def test_choosing_a_loss_lights_what_it_trains(run, visit):
    page = visit(run(GAN).trace)
    for loss, trained in (("g_loss", "generator"), ("d_loss", "critic")):
        page.select_option("#loss", label=loss)
        assert titles(page, ".box:not(.faded)") == [trained, loss]
    page.locator("#tabs").get_by_text("plots").click()
    assert {"d_loss", "g_loss"} <= set(page.locator("#plots .key").all_text_contents())
    for optimizer in ("opt_d", "opt_g"):
        expect(page.get_by_label(f"Gradient norms by step: {optimizer}")).to_be_visible()


def test_it_opens_on_the_fault_and_esc_undoes_a_choice(run, visit):
    trace = run(THREE_FAULTS).trace
    page = visit(trace)
    find(page, "blocks.7.norm")
    page.click("#in")
    before = page.locator("#drawing").bounding_box()
    page.locator(".finding > button").nth(2).click()
    expect_trail(page, "model", "blocks", "21")
    expect(page.locator(".finding > div:visible")).to_contain_text("h = h.round()")
    assert titles(page, ".box:not(.faded)") == ["norm", "mlp", "h"]
    assert page.locator(".selected .banner").text_content() == f"3 {trace.findings[2].kind}"
    assert is_in_view(page, page.locator(".selected"))
    assert page.evaluate(SMALLEST_TEXT) >= 11
    page.keyboard.press("Escape")
    expect_trail(page, "model", "blocks", "7")
    assert page.locator("#drawing").bounding_box() == before
    page.keyboard.press("Escape")
    expect_trail(page, "model", "blocks", "12")
    expect(page.locator(".finding > div:visible")).to_contain_text("h = h.data")


def test_a_diff_opens_where_the_runs_diverge(visit):
    other, reference = reports.place(7, "h = x.relu()"), reports.place(7, "h = x.tanh()")
    reference = replace(reference, label=COUNTERPART)
    finding = replace(reports.finding("divergence"), location=other, spans=(reference,))
    nodes = (
        Node(0, Role.OPERATION, "linear", agrees=True),
        Node(1, Role.OPERATION, "relu", (0,), where=0, agrees=False, marks=(Mark(0, "differs"),)),
    )
    graph, comparison = Graph(nodes, (other,)), "the runs diverge in step 1"
    page = visit(reports.diagnosis(findings=(finding,), draw=lambda: graph, comparison=comparison))
    assert titles(page, ".selected") == titles(page, ".differs") == ["relu"]
    expect(page.locator("#details")).to_contain_text("matches no value in the reference")
    expect(page.locator("#legend")).to_contain_text("matches no value in the reference")
    left, right = (
        page.locator(".excerpts pre", has_text=f"x.{f}").bounding_box() for f in ("tanh", "relu")
    )
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]


def test_a_long_loop_is_folded_and_like_layers_share_a_layout(run):
    data = explorer.data(run(HEALTHY).trace._report)
    assert len(data["layouts"]) < 20 < 70 < len(data["levels"])
    trace = run("""
        cell, state = nn.GRUCell(2, 4), torch.zeros(4)
        for _ in range(300):
            state = cell(torch.ones(2), state) * 0.9
        state.sum().backward()
    """).trace
    boxes = explorer.data(trace._report)["levels"]["top"]["boxes"]
    assert len(boxes) < 10
    assert [len(each["members"]) for each in boxes if each["title"] == "cell"] == [300]


def test_the_header_leads_to_tables_that_do_not_trap_the_wheel(visit):
    page = visit(reports.stack([1.0] * 100), "parameters")
    assert page.title() == "train.py - graphscope"
    page.locator("#parameters td").first.hover()
    page.mouse.wheel(0, 100_000)
    expect(page.locator("#parameters tr").last).to_be_in_viewport()
    expect(page.locator("header")).to_contain_text("train.py clean")
    expect(page.locator("#tabs")).to_be_in_viewport()


def test_memory_adds_up_a_line_as_the_terminal_does(visit):
    rows = reports.stack([1.0] * 12)._report.memory
    once = replace(rows[0], location=reports.place(9), module="head", bytes=3 * 4096)
    page = visit(reports.stack([1.0] * 12, memory=(once, *rows)), "memory")
    expect(page.locator("#memory tbody tr").first).to_contain_text(re.compile(r"train.py:4.*80%"))


def test_sorting_by_norm_puts_missing_gradients_first(visit):
    rows = reports.stack([0.5, 3e-9, 20.0, math.nan, 0.0, *[1.0] * 95])._report.parameters
    page = visit(
        reports.diagnosis(parameters=(*rows, reports.missing_grad("z.weight", "never called"))),
        "parameters",
    )
    names = page.locator("#parameters tbody td:first-child")
    names.last.scroll_into_view_if_needed()
    page.get_by_role("button", name="norm").click()
    first = page.locator("#parameters tbody tr").first
    expect(first).to_contain_text(re.compile("z.weight.*never called"))
    expect(first).to_be_in_viewport()
    assert names.all_text_contents()[1:6:2] == [f"blocks.{n}.attn.weight" for n in (4, 1, 0)]
    page.get_by_role("button", name="norm").press("Enter")
    assert names.all_text_contents()[:3:2] == [f"blocks.{n}.attn.weight" for n in (3, 2)]


def test_the_filter_takes_the_names_that_findings_give(visit):
    page = visit(
        reports.stack([1.0] * 40, aliases={"net.blocks.0.mlp.weight": "blocks.0.mlp.weight"}),
        "parameters",
    )
    table = page.locator("#parameters")
    for query, count in {
        "blocks.3.*": 2,
        "`net.blocks.3.mlp`": 1,
        "blocks.{0..2,30}.mlp.*, blocks.7.* (6)": 6,
        "blocks.{1,2}": 4,
        "MLP weight": 40,
        "": 80,
        "(": 0,
    }.items():
        table.get_by_label("Filter").fill(query)
        assert table.locator("tbody tr:visible").count() == count, query
        expect(table.locator("output")).to_have_text(
            f"{count} of 80 rows" if count else "No row matches."
        )


def test_the_dark_theme_has_no_white_pane(run, visit):
    page = visit(run(THREE_FAULTS).trace)
    brightest = """() => Math.max(...[...document.querySelectorAll("body, #pane, aside, th, input, .frame, .card")]
        .map((each) => getComputedStyle(each)[each instanceof SVGElement ? "fill" : "backgroundColor"])
        .map((colour) => Math.min(...colour.match(/\\d+/g).slice(0, 3))))"""
    assert page.evaluate(brightest) == 255
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(brightest) < 64


def test_nothing_is_cut_off_on_a_phone_or_in_print(run, visit):
    page = visit(run(THREE_FAULTS).trace, width=390)
    widest = """() => Math.max(...[...document.querySelectorAll("td, pre, aside, button, #plots svg")]
        .map((each) => each.getBoundingClientRect().left + each.scrollWidth))"""
    for tab in page.locator("#tabs button").all():
        tab.click()
        assert page.evaluate(widest) <= 390, tab.text_content()
    page.emulate_media(media="print")
    assert page.locator(".finding > div:visible").count() == 3
    assert page.locator("table:visible").count() == 7
    assert page.pdf().count(b"/Type /Page\n") > 4


def test_in_a_notebook_the_explorer_replaces_the_picture_only_if_scripts_run(run, visit):
    html = run(HEALTHY).trace.graph._repr_html_()
    page = visit(html)
    expect(page.locator("img")).to_be_hidden()
    frame = page.frame_locator("iframe")
    box(frame, "{0..23}").locator(".opener").click()
    expect_trail(frame, "model", "blocks", "0")
    frame.locator("#back").click()
    expect_trail(frame, "model", "blocks")
    expect(
        visit(re.sub("<iframe.*</iframe>", "", html, flags=re.DOTALL)).locator("img")
    ).to_be_visible()


def test_each_frame_of_a_notebook_has_its_own_way_back(run, visit):
    page = visit(2 * run(HEALTHY).trace.graph._repr_html_())
    frames = [page.locator("iframe").nth(at).content_frame for at in (0, 1)]
    for frame in frames:
        box(frame, "{0..23}").locator(".opener").click()
    frames[0].locator("#back").click()
    expect_trail(frames[0], "model", "blocks")
    expect_trail(frames[1], "model", "blocks", "0")


def test_in_a_notebook_the_explorer_follows_the_notebooks_theme(run, visit):
    page = visit(run(GAN).trace.graph._repr_html_())
    page.emulate_media(color_scheme="null")  # an emulated scheme would override the frame's
    body = page.frame_locator("iframe").locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    page.evaluate("document.body.style.color = 'white'")
    expect(body).to_have_css("background-color", "rgb(22, 27, 34)")


def test_a_run_unfolds_in_place_and_folds_again(run, visit):
    page = visit(run(HEALTHY).trace)
    box(page, "{0..23}").locator(".chip").nth(17).click()
    page.locator("#details").get_by_text("Unfold").click()
    expect_trail(page, "model", "blocks")
    assert titles(page, ".box.module") == [f"{n}: Block" for n in range(24)]
    assert page.locator("#drawing .edge").count() == 25
    assert is_in_view(page, box(page, "17: Block"))
    page.click("#unfold")
    assert titles(page, ".box.module") == titles(page, ".selected") == ["{0..23}"]


def test_an_unused_layer_comes_into_view(run, visit):
    trace = run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Linear(4, n + 1) for n in range(16))
                self.gate = nn.Linear(4, 16)
            def forward(self, x):
                return torch.cat([expert(x) for expert in self.experts])
        model = Net()
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    """).trace
    page = visit(trace)
    assert titles(page, ".selected") == ["gate"]
    assert is_in_view(page, box(page, "gate"))


def test_the_table_of_states_opens_the_diagnosis_and_the_history_has_a_tab(run, visit):
    page = visit(run(THREE_FAULTS).trace)
    expect(page.locator("#findings > :first-child")).to_contain_text("no gradient")
    page.locator("#tabs").get_by_text("history").click()
    expect(page.locator("#history tbody tr")).to_have_count(3)


def test_a_row_of_a_table_links_to_the_graph(run, visit):
    page = visit(run(HEALTHY, values=True).trace)
    for table, name, shown in (
        ("parameters", "blocks.9.mlp.bias", "blocks.9.mlp.bias parameter"),
        ("layers", "blocks.4.norm", "blocks.4.norm LayerNorm"),
        ("outputs", "head", "head Linear"),
        ("terms", "train.py:27", "loss sum"),
    ):
        page.locator("#tabs").get_by_text(table).click()
        page.locator(f"#{table}").get_by_role("button", name=name, exact=True).click()
        expect(page.locator("#details h2")).to_have_text(shown)
        assert is_in_view(page, page.locator(".box.selected"))


def test_search_shows_all_its_matches(run, visit):
    page = visit(run(HEALTHY).trace)
    page.fill("#search", "blocks")
    count = int(page.locator("#matches output").text_content().split()[0])
    offers = page.locator("#matches button")
    assert count > 150
    while offers.count() < count:
        shown = offers.count()
        offers.last.scroll_into_view_if_needed()
        expect(offers).not_to_have_count(shown)
    offers.last.click()
    assert page.locator(".box.selected").count() == 1


def test_tab_reaches_the_details_and_selects_nothing_on_the_way(run, visit):
    page = visit(run(GAN).trace)
    box(page, "generator").click()
    for _ in range(4):  # the three buttons of the zoom come first
        page.keyboard.press("Tab")
    expect(page.locator("#details :focus")).to_have_text("Open")
    assert titles(page, ".selected") == ["generator"]


def test_each_tab_keeps_its_place_and_a_reload_keeps_the_view(run, visit):
    page = visit(run(HEALTHY).trace)
    find(page, "blocks.7.norm")
    page.select_option("#colour", "gradient norm")
    tabs, main = page.locator("#tabs"), page.locator("main")
    tabs.get_by_text("parameters").click()
    main.evaluate("(main) => main.scrollTo(0, 900)")
    tabs.get_by_text("layers").click()
    assert main.evaluate("(main) => main.scrollTop") == 0
    tabs.get_by_text("parameters").click()
    assert main.evaluate("(main) => main.scrollTop") == 900
    page.reload()
    assert main.evaluate("(main) => main.scrollTop") == 900
    tabs.get_by_text("graph").click()
    expect_trail(page, "model", "blocks", "7")
    expect(page.locator("#colour")).to_have_value("gradient norm")
    assert titles(page, ".selected") == ["norm"]


def test_the_legend_explains_the_marks_of_the_open_level(run, visit):
    page = visit(run(THREE_FAULTS).trace)
    for words in ("the cut at fault", "gets no gradient", "a finding", "outside this module"):
        expect(page.locator("#legend")).to_contain_text(words)
    expect(page.locator("#legend")).not_to_contain_text("has a loss")
    page.locator("#trail").get_by_text("whole step").click()
    expect(page.locator("#legend")).to_contain_text("has a loss")


def test_colour_by_zeros_finds_a_dead_functional_relu(run, visit):
    dead = "model = Net(); model.blocks[17].mlp.bias.data.fill_(-9)"
    program = HEALTHY.replace("x + h", "x + F.relu(h)").replace("model = Net()", dead)
    page = visit(run(program, values=True, ignore=["zero-gradient"]).trace)
    assert "non-finite values" in page.locator("#colour option").all_text_contents()
    page.select_option("#colour", "zeros")
    assert "hsl(40 " in box(page, "17: Block").get_attribute("style")  # the top of the scale


def test_the_heat_map_is_read_on_hover(run, visit):
    frozen = "for _ in range(40):\n        model.head.requires_grad_(_ < 22)"
    page = visit(run(HEALTHY.replace("for _ in range(3):", frozen)).trace, "plots")
    expect(page.get_by_title("head, step 23: frozen")).to_be_visible()
    expect(page.get_by_title("head, step 22: gradient norm")).to_be_visible()


def test_a_name_cannot_inject_markup(run, visit):
    name = "</script><img src=x onerror=alert(1)>$x"
    page = visit(
        run(
            f"model = nn.ModuleDict({{{name!r}: (layer := nn.Linear(2, 1))}})\nlayer(torch.ones(2)).backward()"
        ).trace
    )
    find(page, "onerror")
    expect(page.locator("#details h2")).to_contain_text(name)
    assert page.locator("img").count() == 0


def test_with_no_graphviz_the_rest_of_the_page_works(run, visit, monkeypatch):
    monkeypatch.setattr(layout, "_commands", lambda form: [])
    page = visit(run(THREE_FAULTS).trace)
    expect(page.locator("#findings")).to_contain_text("No picture")
    page.locator(".finding > button").nth(1).click()
    expect(page.locator(".finding > div:visible")).to_contain_text("h = h.detach()")
