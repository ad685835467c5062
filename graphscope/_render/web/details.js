// The panel that describes the chosen box.

const MOST_LINKS = 12;
const HELP =
  "Click a box for its details, or use the arrow keys. Double-click a module, or press Enter, to " +
  "open it. Backspace closes it, and Esc goes back. In a run of layers, click a cell or press [ " +
  "and ] to choose one, and press u to unfold the run.";

const placeOf = (item) => data.lines[item.at] ?? [];
const link = (id, more) => make("button", { class: "link", onclick: () => reveal(id) }, items[id].name, more);

function links(ids = []) {
  const rest = ids.length - MOST_LINKS;
  const placed = (id) => {
    const { parent, role } = items[id];
    const isElsewhere = ![view.level, TOP].includes(parent) && !["module", "parameter"].includes(role);
    return link(id, isElsewhere && make("small", {}, ` in ${items[parent].name}`));
  };
  return [...ids.slice(0, MOST_LINKS).map(placed), rest > 0 && `and ${rest} more`].filter(Boolean);
}

function parameterHistory(id) {
  const { history = [], course } = items[id];
  const isKnown = (at) => typeof history[at] === "number";
  const steps = history.map((y, at) => (isKnown(at) ? `${isKnown(at - 1) ? "L" : "M"}${at} ${1 - y}` : ""));
  const frame = { class: "history", viewBox: `0 -0.1 ${history.length - 1} 1.2`, preserveAspectRatio: "none" };
  const plot = history.length > 1 && make("svg", frame, make("path", { d: steps.join("") }));
  return make("p", {}, link(id), plot, make("small", {}, course ?? ""));
}

function chooser(id, members) {
  const options = members.map((each, at) => new Option(`${at + 1}. ${items[each].name}`, each, false, each === id));
  const onchange = ({ target }) => (select(target.value), byId("member").focus());
  return make("p", {}, make("select", { id: "member", "aria-label": "Which of the run", onchange }, ...options));
}

function describe(id) {
  const item = items[id];
  const [place, source] = placeOf(item);
  const facts = Object.entries(item.facts ?? {}).map(([name, words]) => [name, [words]]);
  const rows = [...facts, ["inputs", links(item.inputs)], ["users", links(item.users)]]
    .filter(([, content]) => content.length)
    .flatMap(([name, content]) => [make("dt", {}, name), make("dd", { class: /\n/.test(content[0]) ? "lines" : "" }, ...content)]);
  const run = parts.find(({ members }) => members.length > 1 && members.includes(id));
  const content = [
    make("h2", {}, item.name, " ", item.kind !== item.name && make("small", {}, item.kind)),
    run && chooser(id, run.members),
    run && !view.unfolded && button(toggleFolds, "Unfold"),
    levels[id] && id !== view.level && button(() => openModule(id), "Open"),
    id === view.level && id !== TOP && button(closeModule, "Close"),
    id !== TOP && button(() => go({ ...UNLIT, path: id }, true), "Path to the loss"),
    id === view.path && !pathToLoss(id).length && make("p", {}, "It does not lead to a loss."),
    ...(item.notes ?? []).map((note) => make("p", { style: "color: var(--alarm)" }, note)),
    place && make("div", {}, make("small", {}, place), make("pre", {}, source || "(source not available)")),
    make("dl", {}, ...rows),
    id === view.level && make("p", { style: "color: var(--muted)" }, HELP),
    item.parameters && make("b", {}, "Gradient norm by step"),
    ...(item.parameters ?? []).map(parameterHistory),
  ];
  byId("details").replaceChildren(...content.filter(Boolean));
}

// The nodes that are computed from this item, and from which a loss is.
function pathToLoss(id) {
  const found = new Set(Object.keys(items).filter((each) => items[each].leads && trailOf(each).includes(id)));
  for (const each of found) {
    for (const user of items[each].users ?? []) if (items[user].leads) found.add(user);
  }
  return [...found];
}
