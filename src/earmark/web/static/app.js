// Keeps the page current, and keeps the reader's place while it changes.
import { auditPage } from "./audit.js";
import { fleetPage } from "./fleet.js";
import { choices, h } from "./parts.js";

const POLL_MS = 2000, REDRAW_MS = 30000;
const byId = (id) => document.getElementById(id);
let view = { pages: [], problems: [] }, tag = "", offline = false, drawnAt = 0;

function draw() {
  const index = Math.min(Number(location.hash.slice(1)) || 0, view.pages.length - 1), page = view.pages[index];
  const focused = document.activeElement?.dataset.key;
  const tab = ({ title }, position) => h("a", { href: `#${position}`, "aria-current": String(position === index), "data-key": `tab ${position}` }, title);
  byId("tabs").replaceChildren(...(view.pages.length > 1 || page?.kind !== "fleet" ? view.pages.map(tab) : []));
  byId("simulated").hidden = !page?.simulated;
  const lost = offline ? ["The dashboard has stopped answering, so this may be out of date."] : [];
  byId("problems").replaceChildren(...[...lost, ...view.problems, ...(page?.errors ?? [])].map((problem) => h("p", {}, problem)));
  byId("page").replaceChildren(...(page ? (page.kind === "audit" ? auditPage : fleetPage)(page).filter(Boolean) : []));
  if (focused) document.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  drawnAt = Date.now();
}

async function poll() {
  const before = [tag, offline].join();
  try {
    const response = await fetch("view.json", { headers: { "If-None-Match": tag }, signal: AbortSignal.timeout(60000) });
    if (response.ok) [view, tag] = [await response.json(), response.headers.get("ETag")];
    offline = !response.ok && response.status !== 304;
  } catch {
    offline = true;
  }
  setTimeout(poll, POLL_MS);
  const isDue = before !== [tag, offline].join() || Date.now() - drawnAt > REDRAW_MS;
  if (isDue) drawnAt = 0;
  if (isDue && getSelection().isCollapsed) draw(); // Not from under someone who is copying a name.
}

choices.onChange = draw;
byId("filter").addEventListener("input", (event) => {
  choices.filter = event.target.value.trim().toLowerCase();
  draw();
});
addEventListener("hashchange", draw);
poll();
