// Asks the server how it is, once a second, and tells of its recoveries.
"use strict";

const NEWS_SECONDS = 60;

/** The last reading at which no core was down. A recovery may begin and end between two readings. */
let lastCalm = null;
let lastRecovery = null;

function newsOf(now) {
  if (now["jaxserve:replica_recovering_seconds"] > 0) {
    return now["jaxserve:replica_up"]
      ? "A replica's core failed, and is being replaced. The other replicas are serving."
      : "The core failed, and is being replaced. Replies will pause, and then carry on.";
  }
  const growth = (name) => now[name] - (lastCalm ?? now)[name];
  const recoveries = growth("jaxserve:recovery_seconds_count");
  if (recoveries > 0) {
    const lost = growth("jaxserve:failed_requests_total");
    const outage = duration(growth("jaxserve:recovery_seconds_sum") / recoveries);
    const cost = lost ? `${counted(lost, "request")} failed.` : "No request was lost.";
    lastRecovery = { time: now.time, text: `The core failed, and was back in ${outage}. ${cost}` };
  }
  lastCalm = now;
  return lastRecovery && now.time - lastRecovery.time < NEWS_SECONDS ? lastRecovery.text : "";
}

function statusOf(now, illness) {
  const up = now["jaxserve:replica_up"];
  if (illness === "shutting_down") return ["Shutting down"];
  if (illness) return ["Down"];
  if (up === now.replicas) return ["Serving", "good"];
  if (up) return [`${up} of ${now.replicas} serving`, "wary"];
  return [now["jaxserve:replica_recovering_seconds"] > 0 ? "Recovering" : "Paused", "wary"];
}

/** The models are listed again only if this changes, since each listing is a line in the server's log. */
let listedFor = null;

async function refresh() {
  const now = parseMetrics(await (await call("metrics")).text());
  const lineUp = `${now.process_start_time_seconds} ${now["jaxserve:served_adapters"]}`;
  if (lineUp !== listedFor) await listModels();
  listedFor = lineUp;
  let illness = null;
  await call("health").catch((error) => {
    if (!error.code) throw error;
    illness = error.code;
  });
  if (isLocked()) return;
  allowChat(true);
  showFigures(now);
  setText("news", newsOf(now));
  showStatus(...statusOf(now, illness));
}

async function poll() {
  if (isLocked() || document.hidden) return;
  try {
    await refresh();
  } catch (error) {
    listedFor = null;
    blankFigures();
    setText("news", error.status === 403 ? error.message : "");
    if (!isLocked()) showStatus(error.status === 403 ? "Refused" : "Unreachable");
  }
}

async function watch() {
  await poll();
  setTimeout(watch, 1000);
}
watch();
