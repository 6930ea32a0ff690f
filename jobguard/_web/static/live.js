// Keeps a page current by fetching it again. The server does all the rendering, and so all the escaping.
"use strict";

const EVERY_MS = 2000;
const PATIENCE_MS = 15000;
const main = document.querySelector("main");
const stale = document.getElementById("stale");
let currentAt = new Date();

// Change only what differs, so that scrolling, focus, a selection and a half-typed filter all survive.
function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const rest = [...shown.childNodes].slice(index);
    const match = rest.find((node) => node.nodeName === child.nodeName && node.id === child.id);
    if (match !== rest[0] || !match) shown.insertBefore(match ?? child, rest[0] ?? null);
    if (match) patch(match, child);
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

function warn(cause) {
  stale.textContent = `${cause} This is how things stood at ${currentAt.toLocaleTimeString()}.`;
  stale.hidden = false;
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (!fresh) throw new Error(`status ${response.status}`);
  // The last figures are worth more than an error page.
  if (response.status >= 500 && !document.getElementById("notice")) {
    return warn(`${fresh.querySelector("h1").textContent}.`);
  }
  patch(main, fresh);
  document.title = page.title;
  currentAt = new Date();
  stale.hidden = true;
}

async function keepCurrent() {
  while (main.hasAttribute("data-live")) {
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
    if (!document.hidden) await refresh().catch(() => warn("The server is not answering."));
  }
}

keepCurrent();
