// Filtering and sorting the tables, and the links from their rows to the graph.

function sortBy(heading) {
  const ascending = heading.ariaSort !== "ascending";
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => ({ row, cell: row.cells[heading.cellIndex] }));
  const byNumber = rows.some(({ cell }) => cell.dataset.value);
  const keyOf = (cell) => (byNumber ? cell.dataset.value : cell.textContent);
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
  heading.closest("main").scrollTop = 0;
}

for (const cell of all("td[data-link]")) {
  const target = Object.hasOwn(data.targets, cell.dataset.link) && data.targets[cell.dataset.link];
  const onclick = () => (reveal(target), update(UNLIT));
  if (target) cell.append(make("button", { class: "link", title: "Show in the graph", onclick }, ...cell.childNodes));
}

for (const table of all("section:not(#graph, #plots) table")) {
  const [headings, rows] = [all("th", table), all("tbody tr", table)];
  for (const cell of all("td", table)) cell.dataset.heading = headings[cell.cellIndex].textContent;
  for (const heading of headings) heading.append(button(() => sortBy(heading), ...heading.childNodes));

  const count = make("output");
  const filter = make("input", { type: "search", "aria-label": "Filter", placeholder: "Filter" });
  filter.oninput = () => {
    const matches = matcher(filter.value);
    for (const row of rows) row.hidden = !matches([...row.cells].map((c) => c.textContent).join(" "));
    const shown = rows.filter((row) => !row.hidden).length;
    count.value = shown ? `${shown} of ${rows.length} rows` : "No row matches.";
  };
  filter.oninput();
  table.parentNode.before(filter, count);
}
