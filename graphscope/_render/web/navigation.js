// What is shown is one plain object, `view`. Back restores an earlier one.

const UNLIT = { finding: null, loss: "", path: null };
const [findings, main] = [all(".finding"), document.querySelector("main")];
// All the frames of a notebook share one history, so only a page by itself uses the browser's.
const usesHistory = window === top;
document.body.classList.toggle("embedded", !usesHistory);
const earlierViews = [];
const fingerprint = byId("data").textContent.length; // a reload may find another report in the file
let view = { section: "graph", level: data.start, unfolded: false, selected: null, colour: "", zoom: 1, depth: 0, scrolls: {}, ...UNLIT };
let drawn = null;

// On a phone it is the whole page that scrolls.
const scroller = (section) => (section === "graph" ? pane : main.scrollHeight > main.clientHeight ? main : document.scrollingElement);

// Notes where the open tab is scrolled to, and saves the view for a reload.
function remember() {
  const { scrollLeft, scrollTop } = scroller(view.section);
  view = { ...view, fingerprint, scrolls: { ...view.scrolls, [view.section]: [scrollLeft, scrollTop] } };
  if (usesHistory) history.replaceState(view, "");
}

function update(change) {
  const tab = view.section;
  view = { ...view, ...change };
  show();
  if (view.section !== tab) restoreScroll();
  remember();
}

function restoreScroll() {
  scroller(view.section).scrollTo(...(view.scrolls[view.section] ?? [0, 0]));
}

function restore(earlier) {
  view = earlier;
  show();
  restoreScroll();
}

// A step that Back undoes. `inPlace` keeps the drawing where it is.
function go(change, inPlace = false) {
  remember();
  if (usesHistory) history.pushState(null, "");
  else earlierViews.push(view);
  const fresh = inPlace ? {} : { zoom: 1, unfolded: view.unfolded && change.level === view.level };
  update({ ...fresh, ...change, depth: view.depth + 1 });
  if (!inPlace) bringIntoView();
}

function bringIntoView() {
  const chosen = drawing.querySelector(".box.selected");
  const box = chosen ?? drawing.querySelector(".box:not(.faded, .off)") ?? drawing.querySelector(".box");
  if (box) centreOn(box);
  remember();
  // The keyboard carries on from here, if what it was on has just been redrawn.
  if (document.activeElement === document.body || document.activeElement.closest("#finder")) {
    if (view.depth) (chosen ?? pane).focus({ preventScroll: true });
  }
}

const select = (selected) => update({ selected });
const openModule = (level) => go({ level, selected: null });
const closeModule = () => view.level !== TOP && reveal(view.level);
const reveal = (id) => go({ section: "graph", level: items[id].parent, selected: id });
const goBack = () => view.depth > 0 && (usesHistory ? history.back() : restore(earlierViews.pop()));

// What was chosen stays in view, or else the first run does.
function toggleFolds() {
  const { boxes, unfolded } = levels[view.level];
  const firstRun = boxes.find(({ members }) => members.length > 1 && items[members[0]].role !== "data");
  if (unfolded) go({ unfolded: !view.unfolded, selected: view.selected ?? firstRun?.members[0] ?? null });
}

function viewOfFinding(finding) {
  const { level = view.level, selected = null } = data.findings[finding] ?? {};
  return { ...UNLIT, finding, level, selected };
}

function zoomTo(zoom) {
  const factor = Math.min(Math.max(zoom, 0.05), 4) / view.zoom;
  const about = (start, size) => (start + size / 2) * factor - size / 2;
  const scroll = [about(pane.scrollLeft, pane.clientWidth), about(pane.scrollTop, pane.clientHeight)];
  view.zoom *= factor;
  scale(view.zoom);
  pane.scrollTo(...scroll);
}

function show() {
  for (const section of all("section")) section.hidden = section.id !== view.section;
  for (const tab of all("#tabs button")) tab.ariaCurrent = tab.textContent === view.section;
  findings.forEach(({ children: [heading, body] }, at) => {
    heading.ariaExpanded = at === view.finding;
    body.hidden = at !== view.finding;
  });
  byId("back").disabled = !view.depth;
  if (!levels[view.level]) return;
  const { unfolded } = levels[view.level];
  const wanted = (view.unfolded && unfolded) || levels[view.level];
  if (drawn !== wanted) draw((drawn = wanted));
  Object.assign(byId("unfold"), { hidden: !unfolded, textContent: view.unfolded ? "Fold" : "Unfold" });
  const lit = view.path ? pathToLoss(view.path) : (data.losses[view.loss]?.[1] ?? data.findings[view.finding]?.lit);
  scale(view.zoom);
  paint(view.selected, lit ?? []);
  showLegend(colourBy(view.colour));
  describe(view.selected ?? view.level);
  const crumbs = trailOf(view.level).map((id, at, trail) => {
    const name = items[id].name.replace(`${items[trail[at - 1]]?.name}.`, "");
    return button(() => trail[at + 1] && reveal(trail[at + 1]), name);
  });
  byId("trail").replaceChildren(...crumbs);
  [byId("colour").value, byId("loss").value] = [view.colour, view.loss];
}

const measures = new Set(Object.values(items).flatMap((item) => Object.keys(item.measures ?? {})));
byId("colour").append(...[...measures].sort().map((measure) => new Option(measure)));
byId("colour").onchange = ({ target }) => update({ ...UNLIT, colour: target.value });
byId("loss").append(...data.losses.map(([name], at) => new Option(name, at)));
byId("loss").hidden = data.losses.length < 2;
byId("loss").onchange = ({ target }) => go({ ...UNLIT, loss: target.value }, true);
byId("tabs").append(...all("section").map(({ id }) => button(() => go({ section: id }, true), id)));
findings.forEach(({ firstChild }, at) => {
  firstChild.onclick = () => (at === view.finding ? go(UNLIT, true) : go(viewOfFinding(at)));
});
byId("back").onclick = goBack;
byId("unfold").onclick = toggleFolds;
byId("step").textContent = data.step ? `step ${data.step.toLocaleString("en")}` : "";
byId("in").onclick = () => zoomTo(view.zoom * 1.25);
byId("out").onclick = () => zoomTo(view.zoom / 1.25);
byId("fit").onclick = () => zoomTo(fitting());
document.querySelector("figure").hidden = !levels[view.level];

// The plain wheel scrolls, as it does everywhere. A pinch arrives as the wheel with Ctrl.
pane.onwheel = (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoomTo(view.zoom * Math.exp(-event.deltaY / 400));
};

document.onkeydown = (event) => {
  const press = (id) => () => byId(id).click();
  const inGraph = { Backspace: closeModule, u: toggleFolds, "+": press("in"), "=": press("in"), "-": press("out") };
  const [next, previous] = [() => moveSelection(1), () => moveSelection(-1)];
  const inPane = { ArrowDown: next, ArrowRight: next, ArrowUp: previous, ArrowLeft: previous };
  const actions = { Escape: goBack, ...(view.section === "graph" && inGraph), ...(pane.contains(event.target) && inPane) };
  const isTyping = event.composedPath().some((each) => each instanceof Element && each.matches("input, select, #finder"));
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
};

onpopstate = ({ state }) => state?.fingerprint === fingerprint && restore(state);
let scrollTimer;
addEventListener("scroll", () => (clearTimeout(scrollTimer), (scrollTimer = setTimeout(remember, 100))), true);

if (usesHistory && history.state?.fingerprint === fingerprint) {
  history.scrollRestoration = "manual";
  restore(history.state);
} else {
  update(byId("verdict").matches(".problems") ? viewOfFinding(0) : {});
  bringIntoView();
}
// In a notebook the page has no height until it has loaded.
if (!innerHeight) addEventListener("resize", bringIntoView, { once: true });
