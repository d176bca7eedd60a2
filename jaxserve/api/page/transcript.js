// The conversation: what is on the screen is what the model is sent, and what a reload brings back.
// Text only ever enters the page as text nodes.
"use strict";

const STORAGE_KEY = `jaxserve ${location.pathname}`;
const STORAGE_VERSION = 1;

/** Each has a question, pictures, reasoning, an answer and a note, and may have `hasFailed`. */
let turns = [];

let isFollowing = true;
let scrolledTo = 0;
let frame = 0;

/** Keeps the end in view unless the reader has scrolled up. It lays the page out once a frame, not once a token. */
function follow() {
  frame ||= requestAnimationFrame(() => {
    const log = byId("log");
    const end = log.scrollHeight - log.clientHeight;
    if (log.scrollTop < Math.min(scrolledTo, end) - 2) isFollowing = false;
    if (log.scrollTop > end - 40 && log.scrollTop > scrolledTo) isFollowing = true;
    if (isFollowing) log.scrollTop = end;
    scrolledTo = log.scrollTop;
    frame = 0;
  });
}
new ResizeObserver(follow).observe(byId("log"));

/** Returns its view. */
function addTurn(turn) {
  const view = copyOf("turn");
  view.querySelector(".question").textContent = turn.question;
  view.querySelector(".pictures").append(...turn.pictures.map(thumbnail));
  turns.push(turn);
  byId("log").append(view);
  isFollowing = true;
  scrolledTo = 0;
  showReply(turn, view);
  return view;
}

/** Only what is new is added, so that a selection in the text stays. */
function showReply(turn, view) {
  for (const [selector, text] of [[".thought", turn.reasoning], [".answer", turn.answer]]) {
    const box = view.querySelector(selector);
    const node = box.firstChild ?? box.appendChild(new Text());
    node.appendData(text.slice(node.length));
  }
  view.querySelector("details").hidden = !turn.reasoning;
  const note = view.querySelector(".note");
  if (note.textContent !== (turn.note || "…")) note.textContent = turn.note || "…";
  note.classList.toggle("error", Boolean(turn.hasFailed));
  follow();
}

const hasReply = (turn) => Boolean(turn.answer || turn.reasoning);

/** A question that got nothing goes back to the message box, before whatever has been typed there since. */
function takeBack(turn) {
  byId("prompt").value = [turn.question, byId("prompt").value].filter(Boolean).join("\n\n");
  setTray([...turn.pictures, ...tray]);
}

function withoutPictures(turn) {
  const note = `${turn.note} Its pictures were too large to keep through a reload.`.trim();
  return turn.pictures.length ? { ...turn, pictures: [], note } : turn;
}

/** A tab may store a few megabytes. Beyond that, the oldest pictures go, and last those in the tray. */
function save() {
  for (let numStripped = 0; numStripped <= turns.length + 1; numStripped++) {
    const state = {
      version: STORAGE_VERSION,
      model: chosenName,
      turns: turns.map((turn, place) => (place < numStripped ? withoutPictures(turn) : turn)),
      draft: byId("prompt").value,
      tray: numStripped > turns.length ? [] : tray,
    };
    try {
      return sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    } catch (error) {
      if (error.name !== "QuotaExceededError") return;
    }
  }
}

function restore() {
  let state = null;
  try {
    state = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    // The browser forbids storage.
  }
  if (state?.version !== STORAGE_VERSION) return;
  chosenName = state.model;
  byId("prompt").value = state.draft;
  setTray(state.tray);
  for (const turn of state.turns) {
    if (turn.note || hasReply(turn)) addTurn({ ...turn, note: turn.note || "Stopped by a reload." });
    else takeBack(turn);
  }
}

restore();
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // A phone may discard a hidden tab without warning.
