// The dialogs that do more than post their fields once.
"use strict";

(() => {
  const { ask, extensions } = actions;
  const RUNS_PER_REQUEST = 512;
  const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
  const counted = (count) => `${count.toLocaleString("en")} run${count === 1 ? "" : "s"}`;

  // With an id, trying again after a lost answer has no second effect.
  extensions["trigger_schedule-dialog"] = (form, given) => void (given.id = newId());

  // Removes an argument that is for the dialog, and not for the server.
  function take(given, name) {
    const value = given[name];
    delete given[name];
    return value;
  }

  extensions["retry-dialog"] = (form, given) => {
    const again = take(given, "again"), allDone = take(given, "all_done");
    const submitter = form.querySelector("footer :last-child");
    submitter.textContent = again ? "Retry again" : allDone ? "Retry anyway" : "Retry";
    submitter.className = `button ${again ? "danger" : "primary"}`;
  };

  extensions["send-dialog"] = (form, given, send) => {
    form.elements.name.value = take(given, "suggested") ?? form.elements.name.value;
    form.elements.name.select(); // so that typing replaces a suggestion
    const tried = new Set();
    given.id = newId();
    return async () => {
      const sending = send(); // throws at once for a value that is not JSON, which is no try
      tried.add(JSON.stringify([form.elements.name.value, form.elements.value.value.trim()]));
      const answer = await sending;
      if (!answer.repeat) return answer;
      if (tried.size === 1) return { message: "Your earlier try had arrived, so it was sent once" };
      tried.clear();
      given.id = newId();
      throw new Error("Nothing was sent: an earlier try had arrived, before your edit. Send again to add this one as a further input.");
    };
  };

  // Shows what the account holds, and if that is nothing, needs a box ticked, which Enter cannot do.
  extensions["lock-dialog"] = extensions["purge-dialog"] = (form, given, send) => {
    const { account } = form.elements;
    const shown = form.querySelector(".preview");
    const ifEmpty = form.querySelector(".if-empty"), goAhead = ifEmpty.querySelector("input");
    let timer;
    async function look() {
      const name = account.value;
      const response = await fetch(`account?${new URLSearchParams({ name })}`).catch(() => null);
      const page = new DOMParser().parseFromString((await response?.text()) ?? "", "text/html");
      const holdings = page.getElementById("holdings");
      holdings?.removeAttribute("id");
      if (name === account.value) {
        shown.replaceChildren(holdings ?? "");
        ifEmpty.hidden = !holdings?.hasAttribute("data-empty");
      }
      return holdings;
    }
    account.oninput = () => {
      shown.replaceChildren();
      ifEmpty.hidden = true;
      goAhead.checked = false;
      clearTimeout(timer);
      if (account.value) timer = setTimeout(look, 150);
    };
    account.oninput();
    return async () => {
      if ((await look())?.hasAttribute("data-empty") && !goAhead.checked) {
        throw new Error("Nothing was done, since this account holds nothing. If the name is right, tick the box to go ahead.");
      }
      return send();
    };
  };

  // Says how many runs match, and then acts on just those.
  extensions["apply-dialog"] = (form, { verb: action, filters, status }) => {
    const shown = form.querySelector(".preview");
    const submitter = form.querySelector("footer :last-child");
    const { kill, reason } = form.elements;
    const title = action[0].toUpperCase() + action.slice(1);
    const refused = [];
    let runs = [], done = 0, changed = 0, blocked = 0, latest;
    submitter.className = `button ${action === "cancel" ? "danger" : "primary"}`;
    form.querySelector("h2").textContent = `${title} all that match?`;
    for (const part of form.querySelectorAll("[data-verb]")) part.hidden = part.dataset.verb !== action;

    const select = (kill.onchange = async () => {
      const turn = (latest = form.dataset.turn = newId());
      submitter.textContent = title;
      submitter.disabled = true;
      shown.textContent = "Finding the runs…";
      const body = JSON.stringify({ action, filters, kill: kill.checked });
      const answer = await ask("select", body).catch(({ message }) => ({ message, runs: [] }));
      if (turn !== form.dataset.turn) return;
      runs = answer.runs;
      shown.textContent = answer.message;
      submitter.textContent = `${title} ${counted(runs.length)}`;
      submitter.disabled = !runs.length;
    });
    select();

    return async () => {
      const options = { action, status, reason: reason.value, kill: kill.checked };
      while (runs.length && form.closest("dialog").open && latest === form.dataset.turn) {
        shown.textContent = `${counted(runs.length)} to go. Closing this stops it.`;
        const answer = await ask("apply", JSON.stringify({ ...options, runs: runs.slice(0, RUNS_PER_REQUEST) }));
        runs = runs.slice(RUNS_PER_REQUEST);
        done += Object.keys(answer.done).length;
        blocked += Object.values(answer.done).filter(({ status }) => status === "blocked").length;
        changed += answer.changed;
        refused.push(...Object.entries(answer.refused));
      }
      const past = { pause: "Paused", resume: "Resumed", cancel: "Cancelled", retry: "Retried" }[action];
      const parts = [`${past} ${counted(done)}`];
      if (blocked && action !== "pause") parts.push(`${blocked.toLocaleString("en")} of them blocked all the same`);
      if (changed) parts.push(`skipped ${counted(changed)} that had changed meanwhile`);
      if (refused.length) parts.push(`${counted(refused.length)} refused, such as ${refused[0].join(": ")}`);
      if (runs.length) parts.push(`stopped with ${counted(runs.length)} to go`);
      return { message: parts.join("; ") };
    };
  };
})();
