// The lead's view. Every text from the server is set with textContent, so none of it is ever markup.

import { $, PLACES, POLL_MS, batchTitle, conversationViews, element, keepToken } from "./common.js";
import { onSingleClick, post, report } from "./common.js";

const COLUMNS = ["Person", "Items", "Skips", "Seconds an item", "Agreement", ""];
let shown = null; // as JSON, so that the page is left alone while nothing changes

async function load(route = "overview", body = {}) {
  try {
    const response = await post(`lead/${route}`, "lead-token", body);
    const reply = await response.json();
    report(reply.error ?? "");
    if (!response.ok || JSON.stringify(reply) === shown) return;
    shown = JSON.stringify(reply);
    const views = reply.batches.map(batchView);
    $("batches").replaceChildren(...(views.length ? views : [element("p", "", "Nothing is waiting for labels.")]));
  } catch {
    report("The server does not answer.");
  }
}

function batchView({ batch, progress, people, disputes }) {
  const view = element("section", "");
  view.append(
    element("h1", "", batchTitle(batch)),
    element("p", "progress", `${progress.done} of ${progress.items} items done; ${progress.needed} needed.`),
    peopleView(batch, people),
    element("p", "faint", "Agreement is with the others, on pairs of answers for which both name a winner."),
    element("h2", "", disputes.length ? "Disputed items" : "No item is disputed"),
    ...disputes.map(disputeView),
  );
  return view;
}

function peopleView(batch, people) {
  const table = element("table", "");
  table.insertRow().append(...COLUMNS.map((title) => element("th", "", title)));
  for (const { name, votes, skips, seconds, agreement, excluded } of people) {
    const share = agreement === null ? "-" : `${Math.round(100 * agreement)}%`;
    const cells = [name, votes, skips, seconds === null ? "-" : seconds.toFixed(0), share];
    const row = Object.assign(table.insertRow(), { className: excluded ? "person excluded" : "person" });
    row.append(...cells.map((cell) => element("td", "", String(cell))));
    const button = element("button", "", excluded ? "Count again" : "Exclude");
    onSingleClick(button, () => load("exclude", { name: batch.name, labeller: name, excluded: !excluded }));
    row.insertCell().append(button);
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
