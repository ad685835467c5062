// The legend, which explains each mark that the open level has.

const sample = (...shapes) => make("svg", { viewBox: "0 0 26 14" }, ...shapes);
const sampleLine = (look) => sample(make("path", { class: `edge ${look}`, d: "M1 7H25" }));
const sampleRect = (look, style = "") => make("rect", { class: look, x: 2, y: 2, width: 22, height: 10, rx: 3, style });
const sampleBox = (look) => sample(make("g", { class: look }, sampleRect("frame")));

// For each mark: what has it in the drawing, its sample, and its meaning.
const LINES = [
  [".edge.flows", () => sampleLine("flows"), "the gradient flows back"],
  [".edge.off", () => sampleLine("off"), "it does not"],
  [".edge.cut:not(.blamed)", () => sampleLine("cut"), "a cut"],
  [".edge.blamed", () => sampleLine("cut blamed"), "the cut at fault"],
  [".note.next", () => make("em", {}, "next"), "from one layer or turn to the next"],
  [".note.each", () => make("em", {}, "each"), "to or from all of a run"],
  [".note.some", () => make("em", {}, "some"), "to or from several of a run"],
];
const FILLS = [
  [".box.module:not(.off, .missing, .differs)", () => sampleBox("module"), "module"],
  [".box.operation:not(.off, .missing, .differs)", () => sampleBox("operation"), "operation"],
  [".box.parameter:not(.off, .missing, .differs)", () => sampleBox("parameter"), "parameter"],
  [".box.leaf:not(.off)", () => sampleBox("leaf"), "other tensor that requires grad"],
  [".box.off:not(.missing)", () => sampleBox("off"), "off the gradient's path"],
  [".box.differs", () => sampleBox("differs"), "matches no value in the reference"],
];
const MARKS = [
  [".box.missing", () => sampleBox("missing"), "gets no gradient"],
  [".box.loss", () => sampleBox("loss"), "has a loss"],
  [".box.port", () => sampleBox("port"), "outside this module"],
  [".band:not(.loss)", () => sample(sampleRect("", "fill: var(--error)")), "a finding, with its number"],
  [".chip", () => sample(sampleRect("chip")), "one layer or turn of a run"],
  [".opener", () => make("b", { class: "opener-sample" }, "\u229E"), "opens"],
  [".box.selected", () => sampleBox("chosen"), "selected"],
  [".box.faded", () => sampleBox("module dim"), "not part of what was chosen"],
];

// `colours` are the keys of "Colour by", whose colours replace the usual fills.
function showLegend(colours) {
  const present = [...LINES, ...(colours.length ? [] : FILLS), ...MARKS].filter(([has]) => drawing.querySelector(has));
  const keys = [...colours, ...present.map(([, draw, meaning]) => [draw(), meaning])];
  byId("legend").replaceChildren(...keys.map((key) => make("span", {}, ...key)));
}
