// Drawing the open level where Graphviz placed it, lighting parts of it, and moving about in it.

const [pane, drawing] = [byId("pane"), byId("drawing")];
const [LINE, MARGIN, MOST_CHIPS] = [16, 32, 96];
let parts = []; // each box, and each chip of a run: its element, and the items that it stands for
let edges = [];

function draw({ boxes, edges: joins, layout }) {
  const places = data.layouts[layout];
  parts = [];
  const drawn = boxes.map((box, at) => drawBox(box, places.boxes[at]));
  edges = joins.map(([tail, head, flow, note]) => {
    const d = places.edges[`${tail} ${head}`];
    const line = make("path", { class: `edge ${flow}`, d, "marker-end": "url(#arrow)" });
    return { element: make("g", {}, line, note && drawNote(note, d)), ends: [drawn[tail], drawn[head]] };
  });
  const tip = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, orient: "auto" };
  const size = { markerUnits: "userSpaceOnUse", markerWidth: 8, markerHeight: 8 };
  const arrow = make("marker", { ...tip, ...size }, make("path", { d: "M0 0L8 4L0 8Z" }));
  drawing.replaceChildren(arrow, ...edges.map(({ element }) => element), ...drawn);
  const [width, height] = places.size.map((extent) => extent + 2 * MARGIN);
  drawing.setAttribute("viewBox", `${-MARGIN} ${-MARGIN} ${width} ${height}`);
}

// Beside the middle of an edge's path.
function drawNote(note, path) {
  const numbers = path.match(/-?[\d.]+/g).map(Number);
  const middle = 2 * Math.floor(numbers.length / 4);
  return make("text", { class: `note ${note}`, x: numbers[middle] + 7, y: numbers[middle + 1] }, note);
}

// The drawing is one stop for Tab, and the arrow keys move between its boxes.
function drawBox({ members, port, title, below, banners }, [x, y, width, height]) {
  const item = items[members[0]];
  const isPort = Boolean(port);
  // Of a run, it is the chosen layer that opens.
  const current = () => (members.includes(view.selected) ? view.selected : members[0]);
  const enter = () => (!isPort && levels[current()] ? openModule(current()) : reveal(current()));
  const element = make("g", {
    class: ["box", ...(isPort ? ["port"] : [item.role, ...(item.states ?? [])])].join(" "),
    transform: `translate(${x} ${y})`,
    tabindex: -1,
    role: "button",
    "aria-label": title,
    onclick: () => select(current()),
    ondblclick: enter,
    onkeydown: (event) => {
      const step = { "[": -1, "]": 1 }[event.key];
      if (step) select(members.at((members.indexOf(current()) + step) % members.length));
      if (event.key === "Enter") enter();
    },
  });
  const corner = isPort ? 13 : item.role === "module" ? 8 : 3;
  element.append(make("title", {}, item.name), make("rect", { class: "frame", width, height, rx: corner }));
  let top = 0;
  const write = (words, name, at = width / 2) => make("text", { class: name, x: at, y: top + 17 }, words);
  for (const [words, severity] of banners) {
    const band = { class: `band ${severity}`, x: 3, y: top + 3, width: width - 6, height: LINE, rx: 2, style: `fill: var(--${severity})` };
    element.append(make("rect", band), make("text", { class: "banner", x: width / 2, y: top + 15 }, words));
    top += LINE;
  }
  element.append(write(title, "title"));
  if (!isPort && levels[members[0]]) {
    const opener = write("\u229E", "opener", width - 13);
    opener.onclick = (event) => (event.stopPropagation(), enter());
    element.append(opener);
  }
  top += LINE;
  if (below) element.append(write(below, "below"));
  parts.push({ element, members });
  if (members.length > 1) element.append(...drawChips(members.slice(0, MOST_CHIPS), width, height));
  return element;
}

function drawChips(members, width, height) {
  const pitch = (width - 16) / members.length;
  return members.map((id, at) => {
    const onclick = (event) => (event.stopPropagation(), select(id));
    const place = { x: 8 + at * pitch, y: height - LINE, width: pitch, height: 11 };
    const element = make("rect", { class: "chip", ...place, onclick }, make("title", {}, items[id].name));
    parts.push({ element, members: [id] });
    return element;
  });
}

// From the top of the drawing to its bottom, and from left to right.
function moveSelection(step) {
  const place = ({ element }) => element.transform.baseVal[0].matrix;
  const boxes = parts.filter(({ element }) => element.matches(".box"));
  boxes.sort((a, b) => place(a).f - place(b).f || place(a).e - place(b).e);
  const at = boxes.findIndex(({ element }) => element === document.activeElement);
  const chosen = boxes.findIndex(({ members }) => members.includes(view.selected));
  const next = boxes[Math.max(at, chosen) < 0 ? 0 : (at < 0 ? chosen : at) + step];
  if (!next) return;
  select(next.members[0]);
  next.element.focus({ preventScroll: true });
  centreOn(next.element);
}

// `lit` are nodes. A module is lit if anything inside it is; with none, nothing fades.
function paint(selected, lit) {
  const bright = new Set(lit.flatMap(trailOf));
  for (const { element, members } of parts) {
    element.classList.toggle("selected", members.includes(selected));
    element.classList.toggle("faded", lit.length > 0 && !members.some((id) => bright.has(id)));
  }
  for (const { element, ends } of edges) {
    element.classList.toggle("faded", ends.some((box) => box.matches(".faded")));
  }
}

function scale(zoom) {
  const { width, height } = drawing.viewBox.baseVal;
  Object.assign(drawing.style, { width: `${width * zoom}px`, height: `${height * zoom}px` });
}

function fitting() {
  const { width, height } = drawing.viewBox.baseVal;
  return Math.min(pane.clientWidth / width, pane.clientHeight / height, 1.5);
}

// `scrollIntoView` would also scroll the notebook that the page may be in.
function centreOn(element) {
  const [box, frame] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  const offset = (start, size) => box[start] + box[size] / 2 - frame[start] - frame[size] / 2;
  pane.scrollBy(offset("x", "width"), offset("y", "height"));
}

pane.onpointermove = (event) => {
  if (event.buttons === 1 && event.pointerType === "mouse") pane.scrollBy(-event.movementX, -event.movementY);
};
