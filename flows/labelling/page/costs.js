// What each of a lead's decisions will do, in words, for the lead to read before taking it.

import { batchTitle } from "./common.js";

export const isTestUnderWay = ({ batch, is_finished, all_votes }) =>
  batch.purpose === "gold" && !is_finished && all_votes > 0;

// `overviews` are those of one recipe's batches.
export function costOfExcluding(name, excluded, overviews) {
  const lines = [excluded ? `Exclude ${name}? You can take this back.` : `Count ${name}'s votes again?`];
  for (const { batch, is_open, is_finished, people } of overviews) {
    const votes = people.find((person) => person.name === name)?.habits.votes;
    if (!votes || (batch.purpose === "gold" && is_finished)) continue; // a test that is over stays as it was decided
    const effect = excluded ? "stop counting" : "count again";
    const askedAgain = excluded && is_open ? ", and their items go to others" : "";
    lines.push(`${batchTitle(batch)}: ${votes} vote(s) ${effect}${askedAgain}.`);
  }
  if (overviews.some((overview) => isTestUnderWay(overview) && !overview.is_released)) {
    lines.push("The candidate under test is not trained again, and the others' votes on it stay.");
    lines.push("For training, this applies from the next round.");
  } else {
    lines.push("It applies to all training from now on. An open round trains again if it has already trained.");
  }
  return lines.join("\n");
}

export function costOfKeeping({ votes, kept }) {
  if (kept) return `Set these ${votes} vote(s) aside? Their items are asked again.`;
  return `Count these ${votes} vote(s) as if they were given under the present rubric? Do so only if it means the same.`;
}

export function costOfReleasing({ is_released, all_votes }) {
  if (is_released) return "Protect this test? Changes that would give it other answers are refused again.";
  return (
    "Allow a new test? If the recipe, its data or who is excluded has changed, the next run trains again. " +
    `The ${all_votes} vote(s) on this test are then of no use, and people start it from the beginning.`
  );
}
