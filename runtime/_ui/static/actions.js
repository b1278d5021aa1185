// Buttons and dialogs that change something. Each posts JSON to api/<action>.
"use strict";

(() => {
  const toast = document.getElementById("toast");
  const DONE = {
    pause: () => "Paused",
    resume: () => "Resumed",
    send: () => "Input sent",
    cancel: (answer) => (answer.cancelled ? "Cancelled" : "The run had already ended"),
    lock: () => "Account locked",
    release: (answer) => (answer.released ? "Hold released" : "That hold was already off"),
    purge: (answer) => `Purge ${answer.job} queued`,
    unschedule: () => "Schedule removed",
  };
  let fading;

  function say(text) {
    toast.textContent = text;
    clearTimeout(fading);
    fading = setTimeout(() => (toast.textContent = ""), 5000);
  }

  async function act(action, body) {
    const headers = { "Content-Type": "application/json", "X-Requested-With": "perdure" };
    const request = { method: "POST", headers, body };
    const response = await fetch(`api/${action}`, { ...request, redirect: "error" }).catch(() => {
      throw new Error("No answer came, so this may or may not have happened.");
    });
    const answer = await response.json().catch(() => ({}));
    if (!response.ok) throw new Error(answer.error ?? `The server answered ${response.status}.`);
    if (action === "retry") return location.assign(`run?${new URLSearchParams({ id: answer.run })}`);
    say(DONE[action](answer));
    live.refresh();
  }

  function bodyOf(form, given) {
    const typed = {};
    for (const field of form.querySelectorAll("input:not([readonly])")) {
      if (field.type === "checkbox") typed[field.name] = field.checked;
      else if (field.value) typed[field.name] = field.value;
    }
    const body = JSON.stringify({ ...given, ...typed });
    const value = form.querySelector("textarea")?.value.trim();
    if (!value) return body;
    try {
      JSON.parse(value);
    } catch (error) {
      throw new Error(`The value is not JSON. Text needs straight double quotes. (${error.message})`);
    }
    // It goes as typed, since JavaScript would round large integers and turn 1.0 into 1.
    return `${body.slice(0, -1)},"value":${value}}`;
  }

  function ask(dialog, action, given) {
    const form = dialog.querySelector("form");
    const refusal = form.querySelector(".refusal");
    form.reset();
    refusal.textContent = "";
    for (const field of form.querySelectorAll("input")) {
      field.readOnly = field.name in given;
      if (field.readOnly) field.value = given[field.name];
    }
    // With an id, sending again after a lost answer delivers the input once.
    if (action === "send") given.id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    form.onsubmit = async (event) => {
      event.preventDefault();
      event.submitter.disabled = true;
      try {
        await act(action, bodyOf(form, given));
        dialog.close();
      } catch (error) {
        refusal.textContent = error.message;
      }
      event.submitter.disabled = false;
    };
    dialog.showModal();
    form.querySelector("input:not([readonly]), textarea, button").focus();
  }

  document.addEventListener("click", (event) => {
    event.target.closest("[data-close]")?.closest("dialog").close();
    const button = event.target.closest("[data-action]");
    if (!button) return;
    const { action, arguments: given } = button.dataset;
    const dialog = document.getElementById(`${action}-dialog`);
    if (dialog) ask(dialog, action, JSON.parse(given));
    else act(action, given).catch((error) => say(error.message));
  });
})();
