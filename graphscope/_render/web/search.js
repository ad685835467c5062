// The search, which finds a module, a variable, a parameter or a line.

const MATCHES_AT_ONCE = 100; // more are added as the list is scrolled, since a step may have 50,000

// The very name or line comes first, then names that end in it, then its assignment, then any other.
function search(query) {
  const [matches, wanted] = [matcher(query), asPath(query.trim())];
  const rank = (item) => {
    const [place = "", source = ""] = placeOf(item);
    const name = data.prefix + item.name;
    const tests = [[item.name, name, place].includes(wanted), name.endsWith(`.${wanted}`)];
    return [...tests, source.startsWith(`${wanted} =`), matches(item.name), matches(`${item.kind} ${place} ${source}`)].indexOf(true);
  };
  const depth = ([id]) => trailOf(id).length;
  const ranked = Object.keys(items).map((id) => [id, id === TOP ? -1 : rank(items[id])]);
  return ranked.filter(([, at]) => at >= 0).sort((a, b) => a[1] - b[1] || depth(a) - depth(b)).map(([id]) => id);
}

function offer(id) {
  const { name, kind, parent } = items[id];
  const where = [kind, parent !== TOP && `in ${items[parent].name}`, placeOf(items[id])[0]];
  const choose = () => (offerMatches(""), reveal(id));
  return make("button", { onclick: choose, tabindex: -1 }, name, make("small", {}, where.filter(Boolean).join(" \u00B7 ")));
}

function offerMatches(query) {
  const [list, found] = [byId("matches"), query.trim() ? search(query) : []];
  const count = found.length === 1 ? "1 match" : `${found.length ? found.length.toLocaleString("en") : "No"} matches`;
  const addMore = () => list.append(...found.splice(0, MATCHES_AT_ONCE).map(offer));
  list.replaceChildren(...(query.trim() ? [make("output", {}, count)] : []));
  addMore();
  list.scrollTop = 0;
  list.onscroll = () => list.scrollTop + 2 * list.clientHeight > list.scrollHeight && addMore();
}

byId("search").oninput = ({ target }) => offerMatches(target.value);
byId("finder").onkeydown = (event) => {
  const [{ key, target }, first] = [event, byId("matches").querySelector("button")];
  if (key.startsWith("Arrow") && !target.matches("input")) event.preventDefault();
  if (key === "Enter" && target.matches("input")) first?.click();
  if (key === "ArrowDown") (target.matches("input") ? first : target.nextSibling)?.focus();
  if (key === "ArrowUp") (target === first || !target.previousSibling ? byId("search") : target.previousSibling).focus();
  if (key === "Escape" || key === "Tab") offerMatches("");
};
document.addEventListener("click", ({ target }) => target.closest("#finder") || offerMatches(""));
