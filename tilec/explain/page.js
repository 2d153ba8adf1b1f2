"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const python = document.getElementById("python");
const pane = () => document.querySelector(".generated:not([hidden])");
const pythonRow = (key) => python.querySelector(`[data-key="${key}"]`);
let chosen = null, places = [], place = 0;

function counterparts(row) {
  const keys = new Set(row.dataset.shows.split(" "));
  return all("[data-from]", pane()).filter((other) => keys.has(other.dataset.from));
}

function mark(name, rows) {
  all(`.${name}`).forEach((row) => row.classList.remove(name));
  rows.forEach((row) => row.classList.add(name));
}

function reveal(row) {
  const box = row.closest(".code");
  box.scrollTop = row.offsetTop - box.clientHeight / 3;
}

function visit(number, scrolls = true) {
  place = places.length ? (number + places.length) % places.length : 0;
  document.getElementById("count").textContent = places.length ? `place ${place + 1} of ${places.length}` : "no code";
  if (places.length && scrolls) reveal(places[place]);
}

// `clicked` is a row of the generated code, which then stays where it is.
function choose(row, clicked) {
  chosen = row;
  const rows = counterparts(row);
  mark("chosen", [row, ...rows]);
  places = rows.filter((other) => !other.previousSibling?.classList.contains("chosen"));
  visit(clicked ? places.findLastIndex((first) => first.offsetTop <= clicked.offsetTop) : 0, !clicked);
  all("[data-about]").forEach((notes) => (notes.hidden = notes.dataset.about !== row.dataset.key));
  document.querySelector(".hint").hidden = all("[data-about]:not([hidden])").length > 0;
}

function act(target) {
  const element = target.closest("button, .linked"), data = element?.dataset ?? {};
  if (data.key) {
    choose(element);
  } else if (data.from || data.go) {
    const row = pythonRow(data.from ?? data.go);
    if (!row) return;
    choose(row, data.from && element);
    reveal(row);
    if (data.go) document.getElementById("source").scrollIntoView();
  } else if (data.tab) {
    all("[data-tab]").forEach((tab) => tab.setAttribute("aria-pressed", tab === element));
    all("[data-pane]").forEach((other) => (other.hidden = other.dataset.pane !== data.tab));
    if (chosen) choose(chosen);
  } else if (data.step && chosen) {
    visit(place + Number(data.step));
  } else if (data.section) {
    document.getElementById(data.section).scrollIntoView();
  } else if ("unfold" in data) {
    const fold = element.closest("tbody");
    fold.nextSibling.hidden = false;
    fold.remove();
  }
}

document.addEventListener("click", (event) => getSelection().isCollapsed || event.target.closest("button") ? act(event.target) : null);
document.addEventListener("keydown", (event) => event.key === "Enter" && event.target.dataset.key && act(event.target));
if (python) {
  document.querySelector(".panes").addEventListener("mouseover", (event) => {
    const data = event.target.closest(".linked")?.dataset, row = data && pythonRow(data.key ?? data.from);
    mark("near", row ? [row, ...counterparts(row)] : []);
  });
  const start = pane().querySelector("[data-from]");
  if (start) pane().scrollTop = start.offsetTop;  // past the helper functions
}
