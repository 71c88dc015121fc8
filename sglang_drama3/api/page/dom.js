// Users' text enters the page only as text nodes and as values of controls, never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

/** Runs `action`, and shows what it throws in the alert line of `place`. */
export async function reporting(place, action) {
  const line = place.matches(".error") ? place : $(".error", place);
  line.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") line.textContent = error.message;
  }
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Shows a dialog, and resolves to whether it was accepted. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export function confirmed(question, verb) {
  const dialog = $("#confirm-dialog");
  $("h2", dialog).textContent = question;
  $(".primary", dialog).textContent = verb;
  return ask(dialog);
}
