"""The page of a 24-layer GPT-2 with values: its size, and the times to write and to open."""

import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import workloads
from playwright.sync_api import sync_playwright

import graphscope

# From the click to the frame after next, by which time the module has been painted.
OPEN = """async () => {
    const start = performance.now();
    document.querySelector(".box .opener").dispatchEvent(new MouseEvent("click", {bubbles: true}));
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    return performance.now() - start;
}"""


def cpu_seconds():
    """With those of Graphviz, which runs in a child process."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds_to_write(path):
    """Each time from a new trace, as a report keeps the graph that it has built."""
    with graphscope.trace(show=False, values=True) as trace:
        workloads.train(workloads.gpt2(layers=24), 3)
    start = cpu_seconds()
    trace.render(path)
    return cpu_seconds() - start


def main(folder):
    svg, html = Path(folder, "graph.svg"), Path(folder, "page.html")
    rounds = [(seconds_to_write(svg), seconds_to_write(html)) for _ in range(5)]
    ratio = statistics.median(page / picture for picture, page in rounds)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(html.as_uri())
        before = page.inner_text("#trail")
        opening = page.evaluate(OPEN)
        assert page.inner_text("#trail") != before
    print("| The page of a 24-layer GPT-2, with values | Result |\n|---|---|")
    print(f"| Time to write | {ratio:.1f}x that of its SVG |")
    print(f"| Size | {html.stat().st_size / 1e6:.2f} MB |")
    print(f"| Opening a module | {opening:.0f} ms |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
