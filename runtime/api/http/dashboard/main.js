// Polls the server, one round at a time, and shows what it finds.

const POLL_MS = 1000;
const INFO_SECONDS = 10;
const NEWS_SECONDS = 60;

const server = new Server();
const timeline = new Timeline();
const timelineView = new TimelineView();
new PromptBox(server);

let state = null; // the body of /phase
let infoDue = 0;
let lostAt = null;
let news = { text: "", until: 0 };

function announce(text) {
  news = { text, until: now() + NEWS_SECONDS };
  infoDue = 0;
}

function showStatus(status, notice) {
  const text = notice ?? (now() < news.until ? news.text : "");
  document.body.dataset.status = status;
  say("status", status);
  byId("notice").hidden = !text;
  say("notice", text);
}

function showKeyForm() {
  byId("key-form").hidden = !server.locked;
  say("key-hint", server.key ? "The server refused that key." : "The layouts and prompts need it. It is not stored.");
}

function show() {
  const span = Number(byId("span").querySelector(":checked").value);
  const intervals = timeline.last(span);
  timelineView.show(intervals, span);
  const { latest } = timeline;
  if (!latest) return;
  const [recent, spanName] = [total(intervals), span === 60 ? "last minute" : `last ${span / 60} min`];
  showTiles(latest, recent, spanName);
  showLayouts(state, latest.phase);
  showPools(latest);
  showHits(latest, recent, spanName);
  showLatency(latest, recent, spanName);
}

async function read() {
  const [text, trouble, phase, info] = await Promise.all([
    server.get("metrics").then((response) => response.text()),
    server.trouble(),
    server.describe("phase"),
    now() < infoDue ? null : server.describe("server_info"),
  ]);
  const growth = timeline.record(Readings.parse(text), !trouble);
  state = phase;
  if (info) {
    showFacts(info);
    infoDue = now() + INFO_SECONDS;
  }
  const time = clock(now());
  if (!growth) announce(`The server was started anew before ${time}, so its counters began again at zero.`);
  else if (growth.sum("restarts_total")) announce(`The ranks were restarted at ${time}. The server's log says why.`);
  else if (lostAt !== null) announce(`The server was out of reach from ${clock(lostAt)} to ${time}.`);
  lostAt = null;
  if (trouble) showStatus("Not ready", `Not ready: ${trouble}`);
  else showStatus(timeline.latest.sum("paused") ? "Paused" : "Live");
}

async function poll() {
  try {
    await read();
  } catch (error) {
    timeline.recordOutage();
    lostAt ??= now();
    // The next server may want no key, or this one.
    server.locked = false;
    const cause = error instanceof Refused ? error.message : "the server does not answer";
    showStatus("Offline", `No data since ${clock(lostAt)}: ${cause}. The page keeps trying.`);
  }
  setTimeout(poll, POLL_MS);
  showKeyForm();
  show();
}

byId("span").addEventListener("change", show);
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  server.key = byId("key").value.trim();
  server.locked = false;
  byId("key").value = "";
  say("key-hint", "Checking…");
});
poll();
