"use strict";
// What the other scripts share: the data that `explorer.py` wrote, and small helpers.

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const { items, levels } = data;
const TOP = "top";
const SVG_TAGS = ["svg", "g", "rect", "path", "text", "title", "marker"];

// Strings become text and never markup, so the user's names cannot inject any.
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const button = (onclick, ...children) => make("button", { onclick }, ...children);
const trailOf = (id) => (id === TOP ? [TOP] : [...trailOf(items[id].parent), id]);

// `self.blocks[2]` is `blocks.2`.
const asPath = (name) => name.replace(/`|\bself\.| \([\d,]+\)$/g, "").replace(/\[(\d+)\]/g, ".$1");

// A test for a name as a finding or a table spells it: `blocks.{0..3}.*, head.bias (9)`.
function matcher(query) {
  const escape = (text) => text.replace(/[\\^$.+?()[\]{}|]/g, "\\$&").replaceAll("*", ".*");
  const numbers = (list) =>
    list.split(",").flatMap((span) => {
      const [first, last = first] = span.split("..").map(Number);
      return Array.from({ length: Math.min(last - first + 1, 5000) }, (_, at) => first + at);
    });
  const pattern = (word) =>
    word
      .split(/\{([\d.,]+)\}/)
      .map((part, at) => (at % 2 ? `(${numbers(part).join("|")})(?!\\d)` : escape(part)))
      .join("");
  const names = asPath(query).split(", ").map((name) => name.trim().split(/\s+/).map(pattern));
  const tests = names.map((words) => words.map((word) => new RegExp(word, "i")));
  // `prefix` is the variable that holds the model, which most names leave out.
  return (text) => tests.some((words) => words.every((word) => word.test(data.prefix + text)));
}
