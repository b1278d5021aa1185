// Keeps <main> up to date by fetching the page again and changing only what differs, so that
// focus, scrolling, selected text, open tracebacks and half-typed fields all stay.
"use strict";

const live = (() => {
  const main = document.querySelector("main");
  const indicator = document.getElementById("live");
  const REST = 10; // times as long as the last update took, so that a huge run loads its host little
  const LONGEST_REST = 4000; // milliseconds; an update that sat out an outage says nothing of the load
  const PATIENCE = 5000; // after which an update that has not come is no longer called live
  const OURS = ["open", "disabled", "aria-disabled"]; // attributes that the server knows nothing of
  let frozen = false;
  let timer;
  let latest = 0;

  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.dataset?.action ?? ""}`;

  function morph(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (OURS.includes(name) || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    morphChildren(old, fresh);
  }

  function morphChildren(old, fresh) {
    const spare = Map.groupBy(old.childNodes, keyOf);
    const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
    for (const node of [...spare.values()].flat()) node.remove();
    let next = old.firstChild;
    for (const [kept, node] of pairs) {
      if (kept) morph(kept, node);
      // Moving an element would take its focus and scrolling away, so text makes way for it.
      if (kept instanceof Element) {
        while (next instanceof Text) {
          const text = next;
          next = text.nextSibling;
          text.remove();
        }
      }
      if (kept === next) next = next.nextSibling;
      else old.insertBefore(kept ?? node, next);
    }
  }

  function show(state) {
    indicator.hidden = !main.dataset.refresh;
    document.getElementById("signed-out").hidden = state !== "Signed out";
    document.getElementById("offline").hidden = state !== "Offline";
    if (indicator.dataset.state === state) return;
    indicator.dataset.state = indicator.firstElementChild.textContent = state;
  }

  // With a refresh of 0 the page is unfinished, and asks for the rest at once.
  function plan(milliseconds, hasFailed) {
    clearTimeout(timer);
    if (frozen || document.hidden || !main.dataset.refresh) return;
    const least = hasFailed ? 2000 : 1000 * main.dataset.refresh;
    timer = setTimeout(refresh, least && Math.max(least, Math.min(REST * milliseconds, LONGEST_REST)));
  }

  // The page, or else the state that says why there is none.
  async function fetchPage() {
    const response = await fetch(location.href, { redirect: "manual" });
    if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) return "Signed out";
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (page.querySelector("main[data-refresh]")) return page;
    return response.ok ? "Signed out" : "Offline"; // some hosts put their login page in its place
  }

  async function refresh() {
    const turn = ++latest;
    const began = performance.now();
    clearTimeout(timer);
    const overdue = setTimeout(() => turn === latest && show("Offline"), PATIENCE);
    const page = await fetchPage().catch(() => "Offline");
    clearTimeout(overdue);
    if (turn !== latest) return;
    const hasFailed = typeof page === "string";
    if (!hasFailed) {
      morph(main, page.querySelector("main"));
      document.title = page.title;
      document.dispatchEvent(new Event("refreshed"));
    }
    show(hasFailed ? page : frozen ? "Frozen" : main.dataset.state);
    plan(performance.now() - began, hasFailed);
  }

  indicator.addEventListener("click", () => {
    frozen = !frozen;
    refresh();
  });

  // A link to another view of the same page keeps the reader's place.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-stay]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    history.pushState(null, "", link.getAttribute("href"));
    // The link itself may be gone by then, and the keyboard must not start again from the top.
    refresh().then(() => link.isConnected || main.focus({ preventScroll: true }));
  });

  // What is pasted often brings spaces along. A name that came by a link stays as it is.
  document.addEventListener("submit", ({ target }) => {
    for (const field of target.querySelectorAll(".filters input")) {
      if (field.value !== field.defaultValue) field.value = field.value.trim();
    }
  });

  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.closest("input, textarea, dialog")) return;
    event.preventDefault();
    document.getElementById("find").focus();
  });

  document.addEventListener("visibilitychange", () => {
    if (!document.hidden && !frozen && main.dataset.refresh) refresh();
  });
  addEventListener("popstate", refresh);
  show(main.dataset.state);
  plan(performance.now());
  return { refresh };
})();
