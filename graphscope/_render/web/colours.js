// Colouring the boxes by a measure, and the legend that says what colours and lines mean.

const UNUSABLE = "#e5393599";
const shade = (share) => `hsl(${215 - 175 * share} 85% 52% / ${0.25 + 0.3 * share})`;

// A log scale over the open level. It spans a factor of 10 at least, so that noise looks flat.
function scaleOf(measure, ids) {
  const logs = ids.map((id) => Math.log10(items[id].measures?.[measure])).filter(Number.isFinite);
  const [least, most] = [Math.min(...logs), Math.max(...logs)];
  const span = Math.max(most - least, 1);
  const low = (least + most - span) / 2;
  const colour = (value) => (value > 0 ? shade((Math.log10(value) - low) / span) : UNUSABLE);
  return { colour, ends: logs.length ? [10 ** low, 10 ** (low + span)] : null };
}

function colourLegend(measure, { ends }) {
  const unit = { "saved memory": " B", "output size": " elements" }[measure] ?? "";
  const text = (value) => (value < 0.01 ? value.toExponential(1) : (+value.toPrecision(2)).toLocaleString("en")) + unit;
  const ramp = `background: linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(shade)})`;
  const scale = ends ? [text(ends[0]), make("i", { style: ramp }), text(ends[1])] : ["none here"];
  const red = [make("i", { style: `background: ${UNUSABLE}; width: 10px` }), "none, 0 or NaN"];
  return [make("b", {}, measure), ...scale, ...(unit ? [] : red)];
}

function lineLegend() {
  const meanings = { flows: "gradient flows back", off: "it does not", cut: "cut" };
  const line = (flow) => make("svg", {}, make("path", { class: `edge ${flow}`, d: "M4 5H30" }));
  const keys = Object.entries(meanings).flatMap(([flow, words]) => [line(flow), words]);
  const differs = [make("i", { style: "background: #e8a33d55; width: 10px" }), "has no equal in the reference"];
  return byId("graph").matches(".diff") ? [...keys, ...differs] : keys;
}

// `parts` are the boxes and chips of the drawing. A run takes its colours from its chips.
function colourBy(measure, parts) {
  const single = parts.filter(({ members, element }) => members.length === 1 && !element.matches(".port"));
  const scale = scaleOf(measure, single.map(({ members }) => members[0]));
  for (const { element, members } of single) {
    const value = items[members[0]].measures?.[measure];
    const plain = measure ? "var(--paper)" : "";
    element.style.setProperty("--shade", value === undefined ? plain : scale.colour(value));
  }
  byId("legend").replaceChildren(...(measure ? colourLegend(measure, scale) : lineLegend()));
}
