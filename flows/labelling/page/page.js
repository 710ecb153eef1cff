// The labelling page. Text is set with textContent. The only HTML is an answer's Markdown, which the server has escaped.

import { $, PLACES, POLL_MS, batchTitle, conversationViews, element, keepToken } from "./common.js";
import { onSingleClick, post, report } from "./common.js";
import { Draft } from "./draft.js";

const main = document.querySelector("main");
let labeller = localStorage.getItem("labeller");
let state = { item: null, last: null };
let draft = null;
let busy = false;

// On failure the item and its ranking stay as they are, to be sent again.
async function send(action, body = {}) {
  if (busy) return;
  busy = true;
  let closed = null;
  try {
    const response = await post(action, "token", { labeller, ...body });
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
    if (action !== "back") report(`Not saved. ${closed}`);
  }
}

function show(next) {
  const before = state.item;
  state = next;
  const { item, items, done, needed, yours, ready } = state;
  $("welcome").hidden = true;
  for (const id of ["task", "details", "tie", "submit", "raw"]) $(id).hidden = !item;
  $("skip").hidden = !item || Boolean(item.mark);
  $("onward").hidden = !item?.mark;
  $("withdraw").hidden = !item?.mark?.ranks;
  $("finished").hidden = Boolean(item);
  $("controls").hidden = !item && !state.last;
  $("back").disabled = !state.last;
  $("who").hidden = false;
  $("who").textContent = labeller;
  $("bar").hidden = !items;
  $("bar").value = items ? done / items : 0;
  const enough = ready ? " · enough to go on" : needed < items ? ` · ${needed} needed` : "";
  $("progress").textContent = items ? `${done} of ${items} done · ${yours} by you${enough}` : "";
  if (item) return showItem(item, before);
  sessionStorage.removeItem("place");
  [$("finished-title").textContent, $("finished-text").textContent] = whyNothingIsShown();
}

function whyNothingIsShown() {
  if (state.excluded) return ["There are no items for you.", "Your votes are not counted. Ask whoever leads the labelling."];
  if (state.ready) return ["All labelled. Thank you.", "The round goes on when its rlhf run command is run again."];
  if (state.items) {
    return ["Nothing more for you now.", "The other items need someone else's vote. This page will show any that come free."];
  }
  return ["Nothing is waiting for labels.", "Items appear here when a round with a human judge asks for them."];
}

function noticeFor(item, before) {
  if (item.mark?.ranks) return "You have voted on this item. That vote stands, unless you submit another or withdraw it.";
  if (item.mark) return "You skipped this item. You can still vote on it.";
  const isSameBatch = before && batchTitle(before.batch) === batchTitle(item.batch);
  if (!isSameBatch || before.rubric_id === item.rubric_id) return "";
  return "The rubric has changed, so please read it again. Your earlier votes are saved, but their items may come back.";
}

// Where this tab is: on which item, whether it has gone back to it, and how far down.
const place = () => JSON.parse(sessionStorage.getItem("place") ?? "{}");

function notePlace() {
  if (!state.item) return;
  const { id, mark } = state.item;
  sessionStorage.setItem("place", JSON.stringify({ id, hasGoneBack: Boolean(mark), top: main.scrollTop }));
}

function showItem(item, before) {
  draft = new Draft(labeller, item);
  $("notice").textContent = noticeFor(item, before);
  $("notice").hidden = !$("notice").textContent;
  $("batch").textContent = batchTitle(item.batch);
  $("final-test").hidden = item.batch.purpose !== "gold";
  $("rubric").textContent = item.rubric ?? "Rank the answers: which would you rather get?";
  $("conversation").replaceChildren(...conversationViews(item.prompt));
  $("answers").replaceChildren(...state.replies.map(answerView));
  $("answers").dataset.count = item.answers.length;
  $("task").dataset.item = item.id;
  $("reason").value = draft.reason;
  leaveControls();
  draw();
  main.scrollTop = place().id === item.id ? place().top : 0;
  notePlace();
}

// With focus on the page, the arrow keys scroll it.
function leaveControls() {
  Object.assign(main, { tabIndex: -1 }).focus({ preventScroll: true });
}

function answerView({ lead_up, answer, html, reasoning, ending }, index, all) {
  const head = element("div", "head");
  head.append(element("strong", "", `Answer ${index + 1}`));
  all.forEach((_, place) => {
    const button = element("button", "", PLACES[place]);
    button.setAttribute("aria-label", `Answer ${index + 1}: ${PLACES[place]}`);
    onSingleClick(button, () => change(() => draft.toggle(index, place)));
    head.append(button);
  });
  const view = element("article", "answer");
  view.append(head, ...conversationViews(lead_up));
  if (reasoning !== null) {
    const folded = element("details", "reasoning");
    folded.append(element("summary", "", "Reasoning"), element("div", "thoughts", reasoning));
    view.append(folded);
  }
  view.append(Object.assign(element("div", "rendered"), { innerHTML: html }), element("div", "text", answer));
  if (ending !== "done") view.append(element("div", "ending", `A limit or a fault stopped this conversation (${ending}).`));
  return view;
}

function change(edit) {
  edit();
  draft.save();
  draw();
}

// Every place that would be stored is shown: a chosen one filled in, and one that follows from the others outlined.
function draw() {
  const final = draft.finalRanks;
  [...$("answers").children].forEach((view, index) => {
    view.classList.toggle("placed", draft.ranks[index] !== null);
    view.classList.toggle("best", final?.[index] === 0);
    view.querySelectorAll("button").forEach((button, place) => {
      button.setAttribute("aria-pressed", draft.ranks[index] === place);
      button.classList.toggle("implied", draft.ranks[index] === null && final?.[index] === place);
    });
  });
  const isDecided = !final || new Set(final).size > 1;
  for (const button of $("strength").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", isDecided && Number(button.dataset.strength) === draft.strength);
  }
  $("submit").disabled = !final;
}

function submit() {
  const ranks = draft.finalRanks;
  if (!ranks) return;
  const strength = new Set(ranks).size > 1 ? draft.strength : null;
  send("vote", { ...asSeen(), ranks, strength, reason: draft.reason });
}

// The server is told what the page showed, so that a tab that is out of date changes nothing unseen.
const asSeen = () => ({ item: state.item.id, rubric_id: state.item.rubric_id, replaces: state.item.mark?.id });
const skip = () => !state.item.mark && send("skip", asSeen());
const withdraw = () => confirm("Your vote on this item will no longer count. Withdraw it?") && send("skip", asSeen());
const back = () => state.last && send("back", { item: state.last });
const onward = () => state.item.mark && send("next");
const allEqual = () => change(() => draft.ranks.fill(0));
const setStrength = (value) => change(() => (draft.strength = draft.strength === value ? null : value));

function clear() {
  draft.strength = null;
  change(() => draft.ranks.fill(null));
}

function showRaw(isRaw) {
  document.body.classList.toggle("raw", isRaw);
  $("raw").setAttribute("aria-pressed", isRaw);
  localStorage.setItem("raw", isRaw);
}

const toggleRaw = () => showRaw(!document.body.classList.contains("raw"));

function askName() {
  for (const id of ["task", "finished", "controls", "who", "raw"]) $(id).hidden = true;
  $("welcome").hidden = false;
  $("name").value = labeller ?? "";
  $("name").focus();
}

const KEYS = {
  enter: submit,
  backspace: clear,
  t: allEqual,
  s: skip,
  n: onward,
  v: toggleRaw,
  q: () => setStrength(1),
  w: () => setStrength(2),
  e: () => setStrength(3),
  r: () => $("reason").focus(),
};

function actionFor(event) {
  const key = event.key.toLowerCase();
  if (event.target === $("reason")) return { enter: submit, escape: leaveControls }[key];
  if (key === "enter" && event.target.matches("button, summary")) return null; // reached by Tab, Enter presses it
  if (key === "u") return back;
  if (!state.item) return null;
  const digit = /^(?:Digit|Numpad)([1-9])$/.exec(event.code);
  return digit ? () => change(() => draft.press(digit[1] - 1, event.shiftKey)) : KEYS[key];
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !$("welcome").hidden) return;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action();
});

// After a click, Enter submits and does not press that button again.
document.addEventListener("click", (event) => {
  if (event.detail && event.target.closest("button, summary") && $("welcome").hidden) leaveControls();
});

$("welcome").onsubmit = (event) => {
  event.preventDefault();
  labeller = $("name").value.trim();
  localStorage.setItem("labeller", labeller);
  send("next");
};
for (const button of $("strength").querySelectorAll("button")) {
  onSingleClick(button, () => setStrength(Number(button.dataset.strength)));
}
$("reason").oninput = () => change(() => (draft.reason = $("reason").value));
const BUTTONS = { submit, tie: allEqual, skip, back, onward, withdraw, who: askName, raw: toggleRaw };
for (const [id, action] of Object.entries(BUTTONS)) onSingleClick($(id), action);
main.onscroll = notePlace;
setInterval(() => labeller && $("welcome").hidden && !state.item && send("next"), POLL_MS);

keepToken("token");
showRaw(localStorage.getItem("raw") === "true");
if (!labeller) askName();
else if (place().hasGoneBack) send("back", { item: place().id });
else send("next");
