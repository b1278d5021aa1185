// Buttons and dialogs that change something. Each posts JSON to api/<action>.
"use strict";

const actions = (() => {
  const toast = document.getElementById("toast");
  const SETTLING = 800; // milliseconds, in which a button that may now mean the opposite is deaf
  const extensions = {}; // by dialog: what prepares it, and gives the function that submits it
  let fading;

  function say(text) {
    toast.textContent = text;
    clearTimeout(fading);
    fading = setTimeout(() => (toast.textContent = ""), 4000 + 50 * text.length);
  }

  function post(route, body) {
    const headers = { "Content-Type": "application/json", "X-Requested-With": "perdure" };
    return fetch(`api/${route}`, { method: "POST", headers, body, redirect: "manual" });
  }

  async function ask(action, body) {
    const response = await post(`${action}?explain`, body).catch(() => {
      throw new Error("No answer came, so this may or may not have happened. It is safe to try again.");
    });
    if (response.type === "opaqueredirect" || response.status === 401) {
      throw new Error("Your sign-in has expired, so nothing was changed. Load the page again to sign in.");
    }
    const answer = await response.json().catch(() => ({}));
    if (!response.ok) throw new Error(answer.error ?? `The server answered ${response.status}.`);
    if (answer.message === undefined) throw new Error("Something else answered, such as a sign-in page. Load the page again.");
    return answer;
  }

  async function report(answer) {
    if (answer.run === undefined) {
      say(answer.message);
      return live.refresh();
    }
    sessionStorage.setItem("perdure-toast", answer.message);
    location.assign(`run?${new URLSearchParams({ id: answer.run })}`);
  }

  function bodyOf(form, given) {
    const typed = {};
    for (const field of form.querySelectorAll("input[name]:not([readonly])")) {
      if (field.type === "checkbox") typed[field.name] = field.checked;
      else if (field.value) typed[field.name] = field.value;
    }
    const body = JSON.stringify({ ...given, ...typed });
    const value = form.querySelector("textarea")?.value.trim();
    if (value === undefined) return body;
    if (!value) throw new Error("The value is empty. To give no value, type null.");
    try {
      JSON.parse(value);
    } catch (error) {
      throw new Error(`The value is not JSON. Text needs straight double quotes. (${error.message})`);
    }
    // It goes as typed, since JavaScript would round large integers and turn 1.0 into 1.
    return `${body.slice(0, -1)},"value":${value}}`;
  }

  function open(dialog, action, given) {
    const form = dialog.querySelector("form");
    const refusal = form.querySelector(".refusal");
    const submitter = form.querySelector("footer :last-child");
    form.reset();
    refusal.textContent = "";
    submitter.disabled = false;
    for (const field of form.querySelectorAll("input")) {
      field.readOnly = field.name in given;
      if (field.readOnly) field.value = given[field.name] ?? "";
    }
    for (const part of form.querySelectorAll("[data-given]")) {
      part.hidden = (given[part.dataset.given] ?? "") === "";
    }
    const send = () => ask(action, bodyOf(form, given));
    const submit = extensions[dialog.id]?.(form, given, send) ?? send;
    let isBusy = false;
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (isBusy) return;
      isBusy = submitter.ariaDisabled = true;
      refusal.textContent = "";
      try {
        const answer = await submit();
        dialog.close();
        report(answer);
      } catch (error) {
        refusal.textContent = error.message;
      }
      isBusy = submitter.ariaDisabled = false;
    };
    dialog.showModal();
    form.querySelector("input:not([readonly], [hidden] *), textarea, button").focus();
  }

  async function actAtOnce(button, action, body) {
    button.ariaDisabled = true;
    await ask(action, body).then(report, (error) => say(error.message));
    setTimeout(() => (button.ariaDisabled = null), SETTLING);
  }

  // The second click of a double click lands on whatever the first has put under the pointer.
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action], dialog button");
    if (!button) return;
    if (event.detail > 1 || button.ariaDisabled === "true") return event.preventDefault();
    if ("close" in button.dataset) return button.closest("dialog").close();
    const { action, arguments: given, dialog: name = action } = button.dataset;
    if (!action) return;
    const dialog = document.getElementById(`${name}-dialog`);
    if (dialog) open(dialog, action, JSON.parse(given));
    else actAtOnce(button, action, given);
  });

  // `authorize` may refuse any change, so each that the page offers is asked about once.
  const verdicts = new Map();
  async function markRefused() {
    const buttons = [...document.querySelectorAll("main [data-action]")];
    for (const { action } of buttons.map((button) => button.dataset)) {
      if (verdicts.has(action)) continue;
      const answered = post(`${action}?check`, "{}");
      verdicts.set(action, answered.then(({ status }) => status === 403, () => false));
    }
    for (const button of buttons) button.disabled = await verdicts.get(button.dataset.action);
    document.getElementById("read-only").hidden = !buttons.some((button) => button.disabled);
  }
  document.addEventListener("refreshed", markRefused);
  markRefused();

  say(sessionStorage.getItem("perdure-toast") ?? "");
  sessionStorage.removeItem("perdure-toast");
  return { ask, extensions };
})();
