// The lead's view. Every text from the server is set with textContent, so none of it is ever markup.

import { $, PLACES, POLL_MS, batchTitle, conversationViews, element, keepToken } from "./common.js";
import { onSingleClick, post, report } from "./common.js";
import { costOfExcluding, costOfKeeping, costOfReleasing, isTestUnderWay } from "./costs.js";

const FIGURES = ["Items", "Ties", "Skips", "Seconds an item", "Agreement"];
let shown = null; // as JSON, so that the page is left alone while nothing changes
const unfolded = new Map(); // whether the lead has opened each batch's disputes

async function load(route = "overview", body = {}) {
  try {
    const response = await post(`lead/${route}`, "lead-token", body);
    const reply = await response.json();
    report(reply.error ?? "");
    if (!response.ok || JSON.stringify(reply) === shown) return;
    shown = JSON.stringify(reply);
    const views = reply.batches.map((overview) => batchView(overview, reply.batches));
    $("batches").replaceChildren(...(views.length ? views : [element("p", "", "No round has asked for labels.")]));
  } catch {
    report("The server does not answer.");
  }
}

// A button that says what it will cost, and acts only if the lead agrees.
function decisionButton(label, cost, route, body) {
  const button = element("button", "", label);
  onSingleClick(button, () => confirm(cost) && load(route, body));
  return button;
}

function batchView(overview, all) {
  const { batch, progress, is_open, rubric, other_rubrics, disputes } = overview;
  const counts = `${progress.done} of ${progress.items} items done; ${progress.needed} needed.`;
  const view = element("section", "");
  view.append(
    element("h1", "", batchTitle(batch)),
    element("p", "progress", is_open ? counts : "Closed: the round has read these votes."),
    element("p", "text", `Rubric: ${rubric || "none"}`),
    ...other_rubrics.map((other) => otherRubricView(other, overview)),
    peopleView(overview, all.filter((other) => other.batch.name === batch.name)),
    element("p", "faint", "Agreement is with the others, on pairs of answers for which both name a winner."),
  );
  if (isTestUnderWay(overview)) view.append(releaseView(overview));
  const folded = element("details", "");
  folded.append(element("summary", "", `Disputed items: ${disputes.length}`), ...disputes.map(disputeView));
  folded.open = unfolded.get(batchTitle(batch)) ?? is_open;
  folded.ontoggle = () => unfolded.set(batchTitle(batch), folded.open);
  view.append(folded);
  return view;
}

function otherRubricView(other, { batch, is_open, rubric_id }) {
  const view = element("div", "other-rubric");
  const status = other.kept ? "are kept" : "are set aside";
  view.append(
    element("p", "", `${other.votes} vote(s) were given under another rubric, and ${status}. It was:`),
    element("p", "text", other.text || "none"),
  );
  const change = { name: batch.name, old: other.id, new: rubric_id, kept: !other.kept };
  const label = other.kept ? "Set them aside" : "Keep them";
  if (is_open) view.append(decisionButton(label, costOfKeeping(other), "keep", change));
  return view;
}

function releaseView(overview) {
  const { batch, is_released } = overview;
  const text = is_released
    ? "The next run may replace this test. "
    : "A change to the recipe that would replace this test is refused. ";
  const change = { name: batch.name, round: batch.round, released: !is_released };
  const label = is_released ? "Protect this test" : "Allow a new test";
  const view = element("p", "release", text);
  view.append(decisionButton(label, costOfReleasing(overview), "release", change));
  return view;
}

function peopleView({ batch, people }, batchesOfRecipe) {
  const table = element("table", "");
  table.insertRow().append(...["Person", ...FIGURES, ""].map((title) => element("th", "", title)));
  for (const { name, habits, excluded_by } of people) {
    const { votes, ties, skips, seconds, agreement, shared_pairs, flags } = habits;
    const row = Object.assign(table.insertRow(), { className: excluded_by ? "person excluded" : "person" });
    row.insertCell().append(element("div", "name", name), ...flags.map((flag) => element("div", "flag", flag)));
    const share = agreement === null ? "-" : `${Math.round(100 * agreement)}% of ${shared_pairs}`;
    [votes, ties, skips, seconds?.toFixed(0) ?? "-", share].forEach((figure, column) => {
      Object.assign(row.insertCell(), { textContent: figure }).dataset.title = FIGURES[column];
    });
    const change = { name: batch.name, labeller: name, excluded: !excluded_by };
    const cost = costOfExcluding(name, change.excluded, batchesOfRecipe);
    const button = decisionButton(excluded_by ? "Count again" : "Exclude", cost, "exclude", change);
    row.insertCell().append(excluded_by === "recipe" ? "Excluded by the recipe" : button);
  }
  const view = element("div", "scrolls");
  view.append(table);
  return view;
}

function disputeView({ prompt, answers, ranks }) {
  const view = element("article", "dispute");
  view.append(...conversationViews(prompt));
  answers.forEach((text, index) => {
    const places = Object.entries(ranks).map(([name, given]) => `${name}: ${PLACES[given[index]] ?? "last"}`);
    const answer = element("div", "disputed-answer");
    answer.append(element("div", "faint", places.join(" · ")), element("div", "text", text));
    view.append(answer);
  });
  return view;
}

keepToken("lead-token");
load();
setInterval(load, POLL_MS);
