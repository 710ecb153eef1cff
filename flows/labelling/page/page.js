// Every text from the server is set with textContent, so none of it is ever markup.
"use strict";

const $ = (id) => document.getElementById(id);
const PLACES = ["Best", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th", "9th"];
const POLL_MS = 5000;

let labeller = localStorage.getItem("labeller");
let state = { item: null, last: null };
let ranks = []; // each shown answer's place, or null
let strength = null;
let busy = false;

// The token comes after the # of the link, which browsers send to no server.
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

function report(problem) {
  $("problem").hidden = !problem;
  $("problem").textContent = problem;
}

// On failure the item and its ranking stay as they are, to be sent again.
async function send(action, body = {}) {
  if (busy) return;
  busy = true;
  let closed = null;
  try {
    const response = await fetch(`api/${action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.getItem("token")}` },
      body: JSON.stringify({ labeller, ...body }),
      signal: AbortSignal.timeout(30000),
    });
    const reply = await response.json();
    report(reply.error ?? "");
    if (response.ok) show(reply);
    if (response.status === 409) closed = reply.error;
  } catch {
    report(`The server does not answer.${action === "next" ? "" : " That may not be saved: try again when it is back."}`);
  } finally {
    busy = false;
  }
  if (closed) {
    await send("next");
    report(`Not saved. ${closed}`);
  }
}

function show(next) {
  state = next;
  const { item, items, done, needed, yours, ready } = state;
  $("welcome").hidden = true;
  $("task").hidden = $("details").hidden = $("skip").hidden = $("tie").hidden = $("submit").hidden = !item;
  $("finished").hidden = Boolean(item);
  $("controls").hidden = !item && !state.last;
  $("undo").disabled = !state.last;
  $("who").hidden = false;
  $("who").textContent = labeller;
  $("bar").hidden = !items;
  $("bar").value = items ? done / items : 0;
  const enough = ready ? " · enough to go on" : needed < items ? ` · ${needed} needed` : "";
  $("progress").textContent = items ? `${done} of ${items} done · ${yours} by you${enough}` : "";
  if (item) return showItem(item);
  const [title, text] = ready
    ? ["All labelled. Thank you.", "The round goes on when its rlhf run command is run again."]
    : items
      ? ["Nothing more for you now.", "The other items need someone else's vote. This page will show any that come free."]
      : ["Nothing is waiting for labels.", "Items appear here when a round with a human judge asks for them."];
  $("finished-title").textContent = title;
  $("finished-text").textContent = text;
}

function showItem(item) {
  $("batch").textContent = `${item.batch.name}, round ${item.batch.round}`;
  $("rubric").textContent = item.rubric ?? "Rank the answers: which would you rather get?";
  const turns = typeof item.prompt === "string" ? [{ role: "prompt", content: item.prompt }] : item.prompt;
  $("conversation").replaceChildren(...turns.map(turnView));
  $("answers").replaceChildren(...state.replies.map(answerView));
  $("answers").dataset.count = item.answers.length;
  $("task").dataset.item = item.id;
  $("reason").value = "";
  // The last turn is the one that was answered. With focus on the page, the arrow keys scroll it.
  const last = $("conversation").lastElementChild;
  $("conversation").scrollTop = last.offsetTop - $("conversation").firstElementChild.offsetTop;
  leaveControls();
  document.querySelector("main").scrollTop = 0;
  clear();
}

function leaveControls() {
  Object.assign(document.querySelector("main"), { tabIndex: -1 }).focus();
}

function turnView({ role, content }) {
  const view = element("div", "turn");
  view.append(element("div", "role", role), element("div", "text", content));
  return view;
}

function answerView({ answer, reasoning }, index, all) {
  const head = element("div", "head");
  head.append(element("strong", "", `Answer ${index + 1}`));
  all.forEach((_, place) => {
    const button = element("button", "", PLACES[place]);
    button.setAttribute("aria-label", `Answer ${index + 1}: ${PLACES[place]}`);
    button.onclick = () => setRank(index, ranks[index] === place ? null : place);
    head.append(button);
  });
  const view = element("article", "answer");
  view.append(head);
  if (reasoning !== null) {
    const folded = element("details", "reasoning");
    folded.append(element("summary", "", "Reasoning"), element("div", "thoughts", reasoning));
    view.append(folded);
  }
  view.append(element("div", "text", answer.replace(/^\s+/, "")));
  return view;
}

function draw() {
  [...$("answers").children].forEach((view, index) => {
    view.classList.toggle("placed", ranks[index] !== null);
    view.classList.toggle("best", ranks[index] === 0);
    view.querySelectorAll("button").forEach((b, place) => b.setAttribute("aria-pressed", ranks[index] === place));
  });
  for (const button of $("strength").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", Number(button.dataset.strength) === strength);
  }
  $("submit").disabled = !finalRanks();
}

// Answers left unplaced share last place, so the best must have been named. Of two, placing either is enough.
function finalRanks() {
  if (ranks.length === 2 && ranks.includes(1) && ranks.includes(null)) return ranks.map((rank) => rank ?? 0);
  if (ranks.includes(null) && !ranks.includes(0)) return null;
  const last = Math.max(...ranks.filter((rank) => rank !== null)) + 1;
  return ranks.map((rank) => rank ?? last);
}

function setRank(index, place) {
  ranks[index] = place;
  draw();
}

function rankNext(index, tied) {
  if (index >= ranks.length) return;
  const worst = Math.max(-1, ...ranks.filter((rank) => rank !== null));
  const place = Math.min(tied ? Math.max(worst, 0) : worst + 1, ranks.length - 1);
  setRank(index, ranks[index] === null ? place : null);
}

function setStrength(value) {
  strength = strength === value ? null : value;
  draw();
}

function clear() {
  ranks = state.item.answers.map(() => null);
  strength = null;
  draw();
}

function allEqual() {
  ranks.fill(0);
  draw();
}

function submit() {
  const final = finalRanks();
  if (!final) return;
  const decided = new Set(final).size > 1;
  send("vote", { item: state.item.id, ranks: final, strength: decided ? strength : null, reason: $("reason").value });
}

const skip = () => send("skip", { item: state.item.id });
const undo = () => state.last && send("undo", { item: state.last });

function askName() {
  for (const id of ["task", "finished", "controls", "who"]) $(id).hidden = true;
  $("welcome").hidden = false;
  $("name").value = labeller ?? "";
  $("name").focus();
}

const KEYS = {
  enter: submit,
  backspace: clear,
  t: allEqual,
  s: skip,
  q: () => setStrength(1),
  w: () => setStrength(2),
  e: () => setStrength(3),
  r: () => $("reason").focus(),
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !$("welcome").hidden) return;
  const key = event.key.toLowerCase();
  const digit = /^(?:Digit|Numpad)([1-9])$/.exec(event.code);
  let action = key === "u" ? undo : state.item && (digit ? () => rankNext(digit[1] - 1, event.shiftKey) : KEYS[key]);
  if (event.target === $("reason")) action = { enter: submit, escape: leaveControls }[key];
  if (key === "enter" && event.target.matches("button")) return; // reached by Tab, Enter presses it
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action();
});

// After a click, Enter submits and does not press that button again.
document.addEventListener("click", (event) => {
  if (event.detail && event.target.closest("button") && $("welcome").hidden) leaveControls();
});

$("welcome").onsubmit = (event) => {
  event.preventDefault();
  labeller = $("name").value.trim();
  localStorage.setItem("labeller", labeller);
  send("next");
};
for (const button of $("strength").querySelectorAll("button")) {
  button.onclick = () => setStrength(Number(button.dataset.strength));
}
$("submit").onclick = submit;
$("tie").onclick = allEqual;
$("skip").onclick = skip;
$("undo").onclick = undo;
$("who").onclick = askName;
addEventListener("hashchange", takeToken);
setInterval(() => labeller && $("welcome").hidden && !state.item && send("next"), POLL_MS);

takeToken();
if (labeller) send("next");
else askName();
