// Calls to the server, its key, and its models. Paths are relative, so that the page also works under a proxy's prefix.
"use strict";

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Leaves an unchanged text alone, so that a screen reader does not say it again. */
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function showStatus(text, mood = "") {
  setText("status", text);
  byId("status").className = mood;
}

class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = error?.code;
  }
}

/** It is never stored, so a reload asks for it again. */
let apiKey = "";

async function call(path, { key = apiKey, body, signal = AbortSignal.timeout(5000) } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const content = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { signal, cache: "no-store", headers, ...content });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key === apiKey) lock();
    throw new Refusal(401, { message: "This server needs its API key." });
  }
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

const isLocked = () => !byId("unlock").hidden;

/** The message box takes no typing until the server has let us in, so that a key cannot land there. */
function allowChat(isAllowed) {
  const wasAllowed = !byId("prompt").disabled;
  byId("prompt").disabled = byId("send").disabled = !isAllowed;
  if (isAllowed && !wasAllowed) byId("prompt").focus();
}

function lock() {
  if (isLocked()) return;
  showStatus("Locked");
  setText("key-problem", apiKey && "The server no longer accepts that key.");
  byId("unlock").hidden = false;
  byId("key").focus();
  allowChat(false);
}

byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").focus();
  byId("key").select();
  setText("key-problem", "");
  setText("problem", "");
  try {
    await listModels(key);
  } catch (error) {
    setText("key-problem", error.status === 401 ? "Wrong key." : "The server could not check the key. Try again.");
    return;
  }
  apiKey = key;
  byId("key").value = "";
  byId("unlock").hidden = true;
  allowChat(true);
  showStatus("Connecting");
  poll();
};

let models = [];
/** The user's choice, which may be older than the list. */
let chosenName = "";
const chosenModel = () => models.find((model) => model.id === chosenName) ?? models[0];

async function listModels(key = apiKey) {
  models = (await (await call("v1/models", { key })).json()).data;
  const model = chosenModel();
  if (chosenName && chosenName !== model.id) {
    setText("problem", `${chosenName} is no longer served, so ${model.id} will answer.`);
    chosenName = "";
  }
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === model.id)));
  byId("model").hidden = false;

  const canChat = model.routes.includes("/v1/chat/completions");
  byId("ask").hidden = byId("log").hidden = !canChat;
  byId("routes").hidden = canChat;
  setText("routes", `This model cannot chat. It serves ${model.routes.join(", ")}.`);
  byId("attach").hidden = byId("picture-hint").hidden = !model.max_pictures;
}

byId("model").onchange = () => {
  chosenName = byId("model").value;
};
