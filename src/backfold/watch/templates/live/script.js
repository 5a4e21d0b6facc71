"use strict";
const MOST_NEWS = 4;
const main = document.querySelector("main");
const stale = document.getElementById("stale");
const heldBack = document.getElementById("held");
const news = new Map(); // the rows that came, or began to fail, while the list held still

function localTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const shifted = new Date(at - at.getTimezoneOffset() * 60000);
    time.textContent = shifted.toISOString().slice(0, 19).replace("T", " ");
  }
}

// The server renders and escapes everything. Null if it has nothing better than what is shown.
async function fetched(url) {
  const cause = stale.querySelector("span");
  let found = null;
  let why = cause.dataset.silent;
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(30000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status !== 503) found = page.querySelector("main");
    else why = page.querySelector("#down, #refusal").textContent;
  } catch {}
  cause.textContent = why;
  stale.hidden = found !== null;
  if (found) localTimes(found);
  return found;
}

// Nodes are changed in place and never moved, which keeps scroll, selection, focus and what is open.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-loaded") || old.isEqualNode(fresh)) return;
  if (old.hasAttribute("data-rows") && held()) return patchRows(old, fresh);
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const ids = new Set([null, ...[...fresh.children].map(idOf)]);
  for (const child of [...old.children]) if (!ids.has(idOf(child)) && !child.open) child.remove();
  let at = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let same = at;
    if (idOf(child)) while (same && idOf(same) !== idOf(child)) same = same.nextSibling;
    if (same && same.nodeName === child.nodeName && idOf(same) === idOf(child)) {
      at = dropUpTo(at, same).nextSibling;
      patch(same, child);
    } else {
      old.insertBefore(child, at);
    }
  }
  dropUpTo(at, null);
}

function held() {
  return document.querySelector("table:hover, table:focus-within, #held:hover") !== null;
}

// While someone points at a list or is in it, no row up to theirs moves, and new ones come last.
function patchRows(old, fresh) {
  const rows = new Map([...old.children].map((row) => [idOf(row), row]));
  const canGrow = !main.querySelector("#sides:hover");
  for (const row of [...fresh.children].reverse()) {
    const known = rows.get(idOf(row));
    const isNews = !known || (row.dataset.trouble && row.dataset.trouble !== known.dataset.trouble);
    if (!old.closest("#sides") && (isNews || news.has(idOf(row)))) news.set(idOf(row), row);
    if (known) patch(known, row);
  }
  if (!canGrow) return;
  const ids = new Set([...fresh.children].map(idOf));
  for (const row of [...old.children].reverse()) {
    if (row.matches(":hover, :focus-within")) break;
    if (!ids.has(idOf(row))) row.remove();
  }
  old.append(...[...fresh.children].filter((row) => !rows.has(idOf(row))));
}

// Those rows may be far off the screen, so a notice that moves nothing names the latest, failing ones first.
function showNews() {
  if (!held()) news.clear();
  const rows = [...news.values()].reverse().sort((a, b) => !a.dataset.trouble - !b.dataset.trouble);
  for (const row of rows.splice(MOST_NEWS)) news.delete(idOf(row));
  const links = rows.map((row) => {
    const link = row.querySelector("a").cloneNode(true);
    if (row.dataset.trouble) link.prepend(`${row.dataset.trouble}: `);
    link.classList.toggle("bad", "trouble" in row.dataset);
    return link;
  });
  const list = document.createElement("span");
  list.append(...links);
  if (!list.isEqualNode(heldBack.lastChild)) heldBack.lastChild.replaceWith(list);
  heldBack.hidden = !rows.length;
}

// Not `.id`, which for a form is its field of that name.
function idOf(node) {
  return node.getAttribute?.("id") ?? null;
}

function dropUpTo(node, end) {
  while (node !== end) {
    const next = node.nextSibling;
    if (!node.open) node.remove();
    node = next;
  }
  return end;
}

async function refresh() {
  const began = performance.now();
  try {
    const fresh = document.hidden ? null : await fetched(location.href);
    if (fresh) patch(main, fresh);
    showNews();
  } finally {
    // A page that is slow to make is asked for less often.
    setTimeout(refresh, Math.min(Math.max(2000, 10 * (performance.now() - began)), 15000));
  }
}

async function load(link) {
  const box = link.closest("[data-loaded]");
  const fresh = await fetched(link.href);
  if (fresh) box.replaceChildren(fresh.querySelector(".beside, #refusal"));
}

main.addEventListener("toggle", ({ target }) => {
  const link = target.open && target.querySelector("[data-loaded] > a");
  if (link) load(link);
}, true);

main.addEventListener("click", (event) => {
  const link = event.target.closest("[data-loaded] a:not([data-whole])");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    load(link);
  }
});

localTimes(main);
if (main.hasAttribute("data-live")) setTimeout(refresh, 2000);
