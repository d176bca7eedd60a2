// Sends the conversation, and streams the reply.
"use strict";

const REPLY_SHARE = 1 / 4;
const DOUBLE_CLICK_MILLISECONDS = 500;

function messagesOf(history, turn) {
  const asked = ({ question, pictures }) => {
    const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    if (question) parts.push({ type: "text", text: question });
    return { role: "user", content: pictures.length ? parts : question };
  };
  return [...history.flatMap((past) => [asked(past), { role: "assistant", content: past.answer }]), asked(turn)];
}

/** Whether the server takes these messages, with a share of its context left for the reply. */
async function fits(model, messages, signal) {
  try {
    const { count } = await (await call("tokenize", { body: { model: model.id, messages }, signal })).json();
    return count <= (1 - REPLY_SHARE) * model.max_model_len;
  } catch (error) {
    if (error.status === 400 || error.status === 413) return false; // Too many pictures, or bytes.
    throw error;
  }
}

/** The fewest of the oldest turns that must be left out. */
async function numToLeaveOut(model, history, turn, signal) {
  let fewest = 0;
  let enough = history.length;
  let guess = 0;
  while (fewest < enough) {
    if (await fits(model, messagesOf(history.slice(guess), turn), signal)) enough = guess;
    else fewest = guess + 1;
    guess = Math.floor((fewest + enough) / 2);
  }
  return enough;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The server hung up before the reply's end.");
}

/** Fills the turn in, and returns the note to put under it. */
async function streamReply(history, turn, view, signal) {
  const model = chosenModel();
  const started = performance.now();
  const numLeftOut = await numToLeaveOut(model, history, turn, signal);
  const messages = messagesOf(history.slice(numLeftOut), turn);
  const body = { model: model.id, messages, stream: true, stream_options: { include_usage: true } };
  let tokens = 0;
  let wasCutShort = false;
  for await (const { choices: [choice], usage } of eventsOf(await call("v1/chat/completions", { body, signal }))) {
    tokens = usage?.completion_tokens ?? tokens;
    wasCutShort ||= choice?.finish_reason === "length";
    turn.reasoning += choice?.delta?.reasoning ?? "";
    turn.answer += choice?.delta?.content ?? "";
    showReply(turn, view);
  }
  const source = models.length > 1 ? `, from ${model.id}` : "";
  const notes = [`${counted(tokens, "token")} in ${duration((performance.now() - started) / 1000)}${source}.`];
  if (wasCutShort) notes.push("The reply reached its limit of tokens.");
  if (numLeftOut === 1) notes.push("To fit the context, the oldest turn was left out.");
  if (numLeftOut > 1) notes.push(`To fit the context, the ${numLeftOut} oldest turns were left out.`);
  return notes.join(" ");
}

function explain(error) {
  if (error instanceof TypeError) return "The connection to the server failed.";
  if (error.code !== "context_length_exceeded") return error.message;
  return `This message is too long for the model's context of ${whole(chosenModel().max_model_len)} tokens.`;
}

let replying = null;

/** One button both sends and stops, so that the focus has nothing to fall off. */
function setReplying(controller) {
  replying = controller;
  setText("send", controller ? "Stop" : "Send");
}

async function send() {
  await trayIsReady;
  const question = byId("prompt").value;
  if (replying || !(question.trim() || tray.length)) return;
  const history = [...turns];
  const turn = { question, pictures: tray, reasoning: "", answer: "", note: "" };
  const view = addTurn(turn);
  byId("prompt").value = "";
  setTray([]);
  setText("problem", "");
  const controller = new AbortController();
  setReplying(controller);
  try {
    turn.note = await streamReply(history, turn, view, controller.signal);
  } catch (error) {
    if (!turns.includes(turn)) return; // It was cleared.
    if (error.code === "model_not_found") listedFor = null;
    turn.hasFailed = !controller.signal.aborted;
    turn.note = turn.hasFailed ? explain(error) : "Stopped.";
    if (!hasReply(turn)) {
      turns.pop();
      view.remove();
      takeBack(turn);
      setText("problem", turn.hasFailed ? turn.note : "");
    }
  } finally {
    setReplying(null);
  }
  showReply(turn, view);
  save();
}

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};

// The second half of a double click must not undo the first. Phones do not count clicks, so time tells too.
byId("send").onclick = (event) => {
  const button = byId("send");
  byId("prompt").focus();
  if (event.detail > 1 || button.ariaDisabled) return;
  button.ariaDisabled = "true";
  setTimeout(() => (button.ariaDisabled = null), DOUBLE_CLICK_MILLISECONDS);
  if (replying) replying.abort();
  else send();
};

byId("clear").onclick = () => {
  replying?.abort();
  turns = [];
  byId("log").replaceChildren(byId("empty"));
  byId("prompt").value = "";
  setTray([]);
  setText("problem", "");
  save();
  byId("prompt").focus();
};
