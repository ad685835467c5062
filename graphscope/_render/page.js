"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Tables: filter and sort.

function sortBy(heading) {
  const ascending = heading.ariaSort !== "ascending";
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => ({ row, cell: row.cells[heading.cellIndex] }));
  const byNumber = rows.some(({ cell }) => cell?.dataset.value);
  const keyOf = (cell) => (byNumber ? cell?.dataset.value : cell?.textContent);
  // Python's "nan" and "inf" count as the largest.
  const number = (key) => (key === "-inf" ? -Infinity : isNaN(key) ? Infinity : Number(key));
  const compare = byNumber
    ? (a, b) => number(a) - number(b) || 0
    : new Intl.Collator("en", { numeric: true }).compare;
  rows.sort((a, b) => {
    const [one, other] = [keyOf(a.cell), keyOf(b.cell)];
    return one && other ? compare(one, other) * (ascending ? 1 : -1) : !one - !other;
  });
  for (const { row } of rows) body.append(row);
}

for (const section of all("section")) {
  for (const heading of all("th", section)) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortBy(heading));
  }
  section.querySelector("input").addEventListener("input", ({ target }) => {
    const words = target.value.toLowerCase().split(" ");
    for (const row of all("tbody tr", section)) {
      row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    }
  });
}

// The graph: a camera over it, which findings steer.

const READABLE = 1.15; // pixels for each of Graphviz's points; the smallest text has 10
const LARGEST_FIT = 1.5;
const pane = document.getElementById("graph");
const svg = pane.querySelector("svg");
const [, , width, height] = svg?.getAttribute("viewBox").split(" ").map(Number) ?? [];
const camera = { x: 0, y: 0, scale: 1 }; // the point in the middle of the pane
let chosen = null;

function look(change) {
  const { x, y, scale } = Object.assign(camera, change);
  const [across, down] = [pane.clientWidth / scale, pane.clientHeight / scale];
  svg?.setAttribute("viewBox", `${x - across / 2} ${y - down / 2} ${across} ${down}`);
}

const fitting = () => Math.min(pane.clientWidth / width, pane.clientHeight / height, LARGEST_FIT);
const pointAt = (x, y) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());
const pan = (x, y) => look({ x: camera.x + x / camera.scale, y: camera.y + y / camera.scale });

function zoom(factor, about = camera) {
  const scale = Math.min(Math.max(camera.scale * factor, fitting() / 2), 8);
  const toward = (axis) => about[axis] + ((camera[axis] - about[axis]) * camera.scale) / scale;
  look({ x: toward("x"), y: toward("y"), scale });
}

// As near to the middle as it gets without showing blank space past the graph's edge.
function moveTo(box) {
  const scale = Math.max(fitting(), READABLE);
  const { left, right, top, bottom } = box.getBoundingClientRect();
  const middle = pointAt((left + right) / 2, (top + bottom) / 2);
  const within = (at, size, room) =>
    size <= room ? size / 2 : Math.min(Math.max(at, room / 2), size - room / 2);
  const x = within(middle.x, width, pane.clientWidth / scale);
  look({ x, y: within(middle.y, height, pane.clientHeight / scale), scale });
}

const boxOf = (number) =>
  svg?.querySelector(`.node.at${number}`) ?? svg?.querySelector(`.node.finding${number}`);

function choose(number) {
  chosen = number;
  for (const entry of all("[data-finding]")) {
    entry.classList.toggle("chosen", entry.dataset.finding === number);
  }
  const drawn = Boolean(boxOf(number));
  for (const part of all("#graph .node, #graph .edge")) {
    part.classList.toggle("faded", drawn && !part.classList.contains(`finding${number}`));
  }
}

function chooseBox(box) {
  const classes = box?.getAttribute("class") ?? "";
  choose((classes.match(/\bat(\d+)/) ?? classes.match(/\bfinding(\d+)/))?.[1] ?? null);
  document.querySelector("div.chosen")?.scrollIntoView({ block: "nearest" });
}

function goBack() {
  choose(null);
  look({ x: width / 2, y: height / 2, scale: fitting() });
}

function onActivate(element, action) {
  element.tabIndex = 0;
  element.addEventListener("keydown", (event) => {
    if (event.target !== element || !["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    action();
  });
}

for (const entry of all("[data-finding]")) {
  const toggle = () => {
    choose(entry.dataset.finding === chosen ? null : entry.dataset.finding);
    if (boxOf(chosen)) moveTo(boxOf(chosen));
  };
  entry.addEventListener("click", ({ target }) => target.closest("summary") || toggle());
  onActivate(entry, toggle);
}
document.addEventListener("keydown", ({ key }) => key === "Escape" && goBack());

if (svg) {
  let drag = null;
  svg.addEventListener("pointerdown", (event) => {
    drag = { box: event.target.closest(".node"), x: event.x, y: event.y, travelled: 0 };
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", ({ x, y }) => {
    if (!drag) return;
    pan(drag.x - x, drag.y - y);
    Object.assign(drag, { x, y, travelled: drag.travelled + Math.hypot(drag.x - x, drag.y - y) });
  });
  svg.addEventListener("pointerup", () => drag?.travelled < 5 && chooseBox(drag.box));
  svg.addEventListener("lostpointercapture", () => (drag = null));
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 500), pointAt(event.x, event.y));
  });
  for (const box of all(".node.at", svg)) {
    onActivate(box, () => chooseBox(box));
    box.addEventListener("focus", () => box.matches(":focus-visible") && moveTo(box));
  }

  const [closer, further] = [() => zoom(1.4), () => zoom(1 / 1.4)];
  const keys = {
    ArrowLeft: () => pan(-60, 0),
    ArrowRight: () => pan(60, 0),
    ArrowUp: () => pan(0, -60),
    ArrowDown: () => pan(0, 60),
    "+": closer,
    "=": closer,
    "-": further,
  };
  // Also from a finding or a button. Elsewhere, these keys scroll and type.
  document.addEventListener("keydown", (event) => {
    const steers = event.target.matches("figure *, [data-finding]");
    if (!steers || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  });
  document.getElementById("in").addEventListener("click", closer);
  document.getElementById("out").addEventListener("click", further);
  document.getElementById("fit").addEventListener("click", goBack);
  new ResizeObserver(() => look({})).observe(pane);

  goBack();
  const first = boxOf(1) ?? svg.querySelector(".node.at") ?? svg.querySelector(".node");
  if (first) moveTo(first);
}
