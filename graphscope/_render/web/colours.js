// Colouring the boxes by a measure.

const UNUSABLE = "#e5393599";
const shade = (share) => `hsl(${215 - 175 * share} 85% 52% / ${0.25 + 0.3 * share})`;
const swatch = (background, width = 10) => make("i", { style: `background: ${background}; width: ${width}px` });
const ramp = () => swatch(`linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(shade)})`, 70);

// A scale gives each value its colour, and has the keys that explain it.
const SHARES = {
  zeros: () => ({ colour: shade, keys: [["0%", ramp(), "100%"], ["a module shows its worst activation"]] }),
  "non-finite values": () => ({
    colour: (share) => (share > 0 ? UNUSABLE : shade(0)),
    keys: [[swatch(shade(0)), "none"], [swatch(UNUSABLE), "some, in it or inside it"]],
  }),
};

// Over the open level. It spans a factor of 10 at least, so that noise looks flat.
function logScale(measure, ids) {
  const logs = ids.map((id) => Math.log10(items[id].measures?.[measure])).filter(Number.isFinite);
  const [least, most] = [Math.min(...logs), Math.max(...logs)];
  const span = Math.max(most - least, 1);
  const low = (least + most - span) / 2;
  const unit = { "saved memory": " B", "output size": " elements" }[measure] ?? "";
  const text = (value) => (value < 0.01 ? value.toExponential(1) : (+value.toPrecision(2)).toLocaleString("en")) + unit;
  const range = logs.length ? [text(10 ** low), ramp(), text(10 ** (low + span))] : ["none here"];
  return {
    colour: (value) => (value > 0 ? shade((Math.log10(value) - low) / span) : UNUSABLE),
    keys: unit ? [range] : [range, [swatch(UNUSABLE), "none, 0 or NaN"]],
  };
}

// Returns the keys for the legend. A run takes its colours from its cells.
function colourBy(measure) {
  const single = parts.filter(({ members, element }) => members.length === 1 && !element.matches(".port"));
  const scale = SHARES[measure]?.() ?? logScale(measure, single.map(({ members }) => members[0]));
  for (const { element, members } of single) {
    const value = items[members[0]].measures?.[measure];
    const plain = measure ? "var(--paper)" : "";
    element.style.setProperty("--shade", value === undefined ? plain : scale.colour(value));
  }
  return measure ? [[make("b", {}, measure)], ...scale.keys] : [];
}
