// Keeps a page current, says how old it is, and sends the token of a console on its own port.
"use strict";

const INTERVAL = 1000;
const one = (selector, within = document) => within.querySelector(selector);
let paused = false;
let pressed = false;
let loadedAt = Date.now();

// The token stays out of the history, and out of links that are copied.
const address = new URL(location.href);
const token = address.searchParams.get("token");
if (token && !one("[data-locked]")) localStorage.setItem("tiered-token", token);
address.searchParams.delete("token");
history.replaceState(null, "", address);

// Returns the page, or says why there is none.
async function request(url, method = "GET") {
  const headers = { "x-tiered-token": localStorage.getItem("tiered-token") ?? "" };
  const response = await fetch(url, { method, headers }).catch(() => null);
  const page = new DOMParser().parseFromString((await response?.text().catch(() => "")) ?? "", "text/html");
  const ours = one("[data-address]", page);
  let trouble = "The console does not answer. If it was restarted, open the link that it printed.";
  if (response?.redirected || [401, 403].includes(response?.status)) trouble = "Your login has ended. Reload the page.";
  if (one("[data-locked]", page)) trouble = "The console was restarted, or this browser has not opened it yet. Open the link that “tiered console” printed, then this page again.";
  if (method === "POST" && !response) trouble += " The action may or may not have been carried out.";
  one("#lost").hidden = Boolean(ours);
  one("#lost").textContent = ours ? "" : trouble;
  return ours && page;
}

function show(page) {
  document.title = page.title;
  document.body = page.body;
  loadedAt = Date.now();
}

// Changes only what differs, so that scrolling, typing and open details go on undisturbed.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.attributes) return void (old.data = fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const left = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    const at = child.id ? left.findIndex((each) => each.id === child.id) : left[0]?.nodeName === child.nodeName && !left[0].id ? 0 : -1;
    for (const each of left.splice(0, at)) each.remove();
    at < 0 ? old.insertBefore(child, left[0] ?? null) : morph(left.shift(), child);
  }
  for (const each of left) each.remove();
}

const held = () => (paused ? "Paused" : getSelection().isCollapsed ? "" : "Paused while text is selected");

async function refresh() {
  const began = Date.now();
  const onward = one("[data-onward]");
  if (one("[data-locked]")) {
    const page = await request(location.href);
    if (page) show(page);
  } else if ((onward || one("[data-live]")) && !held() && !document.hidden) {
    const page = await request(onward?.href ?? location.href);
    // A click is lost if its element goes between the press and the release.
    if (page && !held() && !pressed) {
      const part = onward?.closest("[id]");
      const id = part && page.getElementById(part.id) ? part.id : "main";
      document.title = page.title;
      const focused = document.activeElement.getAttribute("href");
      morph(document.getElementById(id), page.getElementById(id));
      if (focused) one(`a[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
      loadedAt = Date.now();
    }
  }
  tellAge();
  // A slow page, such as a search of the whole log, is fetched less often.
  setTimeout(refresh, one("[data-onward]") ? INTERVAL / 10 : Math.max(INTERVAL, 4 * (Date.now() - began)));
}

function tellAge() {
  if (one("[data-locked]")) return void (one("#age").hidden = !one("#lost").hidden);
  const live = one("[data-live], [data-onward]");
  const age = Math.round((Date.now() - loadedAt) / 1000 + Number(one("main").dataset.age));
  const old = age < 120 ? `${age} s old` : `${Math.round(age / 60)} min old`;
  const text = !live ? `Not live: ${old}` : held() ? `${held()}: ${old}` : age > 3 ? old : "Live";
  one("#age").textContent = text;
  one("#age").className = live && text !== "Live" ? "bad" : "";
  one("#pause").hidden = !live;
  one("#pause").textContent = paused ? "Resume" : "Pause";
}

addEventListener("pointerdown", (event) => (pressed = event.button === 0));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (pressed = false));
addEventListener("click", (event) => {
  if (event.target.id === "pause") paused = !paused;
  tellAge();
});
// The answer to an action is the page that the user came from, with the outcome on top.
addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  Object.assign(one("button", form), { disabled: true, textContent: "Working…" });
  const page = await request(form.action, "POST");
  if (!page) return;
  show(page);
  history.replaceState(null, "", document.body.dataset.address);
  scrollTo(0, 0);
  tellAge();
});
setInterval(tellAge, INTERVAL / 2);
tellAge();
setTimeout(refresh, one("[data-locked], [data-onward]") ? 0 : INTERVAL);
