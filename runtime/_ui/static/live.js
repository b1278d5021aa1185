// Keeps <main> up to date by fetching the page again and changing only what differs, so that
// focus, scrolling, selected text, open tracebacks and half-typed fields all stay.
"use strict";

const live = (() => {
  const main = document.querySelector("main");
  const indicator = document.getElementById("live");
  const REST = 10; // times as long as the last update took, so that a huge run loads its host little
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
      if (name === "open" || value === old.getAttribute(name)) continue;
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
    if (indicator.dataset.state === state) return;
    indicator.dataset.state = indicator.firstElementChild.textContent = state;
  }

  function plan(milliseconds) {
    clearTimeout(timer);
    if (frozen || document.hidden || !main.dataset.refresh) return;
    timer = setTimeout(refresh, Math.max(1000 * main.dataset.refresh, REST * milliseconds));
  }

  async function fetchPage() {
    const response = await fetch(location.href, { redirect: "error" });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return page.querySelector("main[data-refresh]") && page;
  }

  async function refresh() {
    const turn = ++latest;
    const began = performance.now();
    const page = await fetchPage().catch(() => null);
    if (turn !== latest) return;
    if (page) {
      morph(main, page.querySelector("main"));
      document.title = page.title;
    }
    show(!page ? "Offline" : frozen ? "Frozen" : "Live");
    plan(page ? performance.now() - began : 0);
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
    refresh();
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
  show("Live");
  plan(performance.now());
  return { refresh };
})();
