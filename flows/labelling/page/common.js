// What the labelling page and the lead's view share.

export const $ = (id) => document.getElementById(id);
export const PLACES = ["Best", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th", "9th"];
export const POLL_MS = 5000;

// The text is set with textContent, so it is never markup.
export function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

export function report(problem) {
  $("problem").hidden = !problem;
  $("problem").textContent = problem;
}

// The token comes after the # of the link, which browsers send to no server. It is kept for other tabs.
export function keepToken(key) {
  const take = () => {
    const token = new URLSearchParams(location.hash.slice(1)).get("token");
    if (!token) return;
    localStorage.setItem(key, token);
    history.replaceState(null, "", location.pathname);
  };
  addEventListener("hashchange", take);
  take();
}

export function post(route, tokenKey, body) {
  return fetch(`api/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${localStorage.getItem(tokenKey)}` },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(30000),
  });
}

// The second click of a double click would act on whatever the first one brought up.
export function onSingleClick(button, action) {
  button.onclick = (event) => event.detail <= 1 && action();
}

export function batchTitle({ name, round, purpose }) {
  if (round === 0) return `${name}: a comparison of models`;
  return `${name}, round ${round}: ${purpose === "gold" ? "the final test" : "votes to learn from"}`;
}

export function conversationViews(prompt) {
  const turns = typeof prompt === "string" ? [{ role: "prompt", content: prompt }] : prompt;
  return turns.map(({ role, content }) => {
    const view = element("div", "turn");
    view.append(element("div", "role", role), element("div", "text", content));
    return view;
  });
}
