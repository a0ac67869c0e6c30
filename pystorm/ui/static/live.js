// Keeps a page current by patching it from a fresh copy. Nodes that stay are never replaced, so
// focus, scroll positions, open details, selections and typed text stay too.
"use strict";

const EVERY_MS = 2000;
const PATIENCE_MS = 15000;
const root = document.documentElement;
const byId = (id) => document.getElementById(id);
let paused = false;
let answeredAt = new Date();

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue && !isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh) || old.matches("input, select, textarea, [data-keep]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A child is known by its id, or else by its place among the others of its kind.
function keyed(parent) {
  const counts = new Map();
  const children = new Map();
  for (const child of parent.childNodes) {
    const kind = child.id ? `#${child.id}` : child.nodeName;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    children.set(`${counts.get(kind)} ${kind}`, child);
  }
  return children;
}

function patchChildren(old, fresh) {
  const have = keyed(old);
  const want = keyed(fresh);
  for (const [key, child] of have) if (!want.has(key)) child.remove();
  let next = old.firstChild;
  for (const [key, wanted] of want) {
    const child = have.get(key) ?? wanted;
    if (child !== wanted) patch(child, wanted);
    // Moving a node would cost it its focus and scroll position, so text moves round it instead.
    while (child !== wanted && child !== next && next?.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (child === next || (child.parentNode === old && child.contains(document.activeElement))) {
      next = child.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
}

const followed = () => document.querySelector("[data-follow]");
const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 24;

function markOld(why) {
  root.classList.toggle("offline", Boolean(why));
  const text = why && `${why} These figures are old: they are from ${answeredAt.toLocaleTimeString()}.`;
  if (byId("offline").textContent !== text) byId("offline").textContent = text;
}

async function refresh() {
  let response, text;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    text = await response.text();
  } catch {
    return markOld("The UI does not answer.");
  }
  if (response.status === 401) return markOld("You are signed out. Run: pystorm token --link.");
  const page = new DOMParser().parseFromString(text, "text/html");
  const main = page.querySelector("main");
  if (!response.ok || !main) {
    return markOld(page.getElementById("problem")?.textContent ?? `The UI answers ${response.status}.`);
  }
  if (paused) return;
  const box = followed();
  const stick = box && isAtEnd(box);
  // Someone who has scrolled up in a log is reading it.
  box?.toggleAttribute("data-keep", !stick);
  patch(document.querySelector("main"), main);
  if (stick) box.scrollTop = box.scrollHeight;
  document.title = page.title;
  answeredAt = new Date();
  markOld("");
}

async function loop() {
  try {
    if (!paused && !document.hidden) await refresh();
  } finally {
    setTimeout(loop, EVERY_MS);
  }
}

if (followed()) followed().scrollTop = followed().scrollHeight;
if (byId("pause")) {
  byId("pause").hidden = false;
  byId("pause").addEventListener("click", (event) => {
    paused = !paused;
    event.target.textContent = paused ? "Resume updates" : "Pause updates";
    markOld(paused ? "Updates are paused." : "");
  });
  setTimeout(loop, EVERY_MS);
}
// An action may take a while, and must not be sent twice.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});
addEventListener("keydown", (event) => {
  const isSend = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  // The pause button is in the form that signs out.
  if (isSend && event.target.closest("main")) event.target.form?.requestSubmit();
});
addEventListener("pageshow", () => [...document.forms].forEach((form) => (form.ariaBusy = null)));
