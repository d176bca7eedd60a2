// The figures. Each gives a value, and a line of detail, from the newest reading and one up to 10 s older.
"use strict";

const WINDOW = 10;
const HISTORY = 60;
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const duration = (seconds) =>
  seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
const rate = (now, then, name) => (now[name] - then[name]) / (now.time - then.time);
const mean = (now, then, name) => rate(now, then, `${name}_sum`) / rate(now, then, `${name}_count`);
const shown = (value, format) => (Number.isFinite(value) ? format(value) : "–");
const latency = (name) => (now, then) => [
  mean(now, then, name),
  `${shown(now[`${name}_sum`] / now[`${name}_count`], duration)} overall`,
];

const figures = [
  ["throughput", "Output tokens/s", whole, (now, then) => [
    rate(now, then, "vllm:generation_tokens_total"),
    `${shown(rate(now, then, "vllm:prompt_tokens_total"), whole)} of prompt`,
  ]],
  ["running", "Running", whole, (now) => [
    now["vllm:num_requests_running"],
    `${whole(now["vllm:num_requests_waiting"])} waiting`,
  ]],
  ["first-token", "First token", duration, latency("vllm:time_to_first_token_seconds")],
  ["next-token", "Between tokens", duration, latency("vllm:inter_token_latency_seconds")],
  ["cache", "Cache in use", percent, (now) => [
    now["vllm:kv_cache_usage_perc"],
    `${percent(now["vllm:prefix_cache_hits_total"] / now["vllm:prefix_cache_queries_total"] || 0)} prefix hits`,
  ]],
  ["restarts", "Core restarts", whole, (now) => [
    now["jaxserve:core_restarts_total"],
    `Requests lost: ${whole(now["jaxserve:failed_requests_total"])}`,
  ]],
].map(([id, title, format, read]) => {
  const card = byId("figures").appendChild(copyOf("figure"));
  card.id = id;
  card.querySelector("dt").textContent = title;
  return { card, format, read, history: [] };
});

/** Each metric's sum over its labels, and the number of replicas. */
function parseMetrics(text) {
  const sums = { time: performance.now() / 1000, replicas: 0 };
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{[^\n]*\})? (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
    if (name === "jaxserve:replica_up") sums.replicas += 1;
  }
  return sums;
}

function draw({ card, format, history }, value, detail) {
  history.push(value || 0);
  if (history.length > HISTORY) history.shift();
  const top = Math.max(...history) || 1;
  const points = history.map((past, place) => `${HISTORY - history.length + place},${1 - past / top}`);
  card.querySelector("polyline").setAttribute("points", points.join(" "));
  card.querySelector("b").textContent = shown(value, format);
  card.querySelector("small").textContent = detail;
}

let readings = [];

function showFigures(now) {
  // Counters that went back belong to a new server.
  const isComparable = (old) =>
    now.time - old.time < WINDOW && old["vllm:generation_tokens_total"] <= now["vllm:generation_tokens_total"];
  readings = [...readings.filter(isComparable), now];
  for (const figure of figures) draw(figure, ...figure.read(now, readings[0]));
}

function blankFigures() {
  for (const figure of figures) draw(figure, NaN, "\u00a0");
}

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
