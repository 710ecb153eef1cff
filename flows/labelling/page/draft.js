// A vote that has not been sent yet. It is kept in the browser, so that a reload brings it back.

const MOST_KEPT = 50;

export class Draft {
  constructor(labeller, item) {
    // An item's number alone could be another workspace's, served from the same address.
    const endings = item.answers.map((text) => text.slice(-200));
    this.key = JSON.stringify([labeller.toLowerCase(), item.id, item.rubric_id, item.mark?.id, endings]);
    const unranked = { ranks: item.answers.map(() => null), strength: null, reason: "" };
    const given = item.mark?.ranks ? structuredClone(item.mark) : unranked;
    const { ranks, strength, reason } = stored().find((draft) => draft.key === this.key) ?? given;
    this.ranks = ranks; // each shown answer's place, or null
    this.strength = strength;
    this.reason = reason;
    this.lastPlace = null; // the place that was given last, which Shift ties with
  }

  save() {
    const others = stored().filter((draft) => draft.key !== this.key);
    localStorage.setItem("drafts", JSON.stringify([this, ...others].slice(0, MOST_KEPT)));
  }

  get firstFreePlace() {
    return this.ranks.findIndex((_, place) => !this.ranks.includes(place));
  }

  // The ranks that would be stored, or null if there are none yet. Unplaced answers share the first free place.
  get finalRanks() {
    const unplaced = this.ranks.filter((rank) => rank === null).length;
    if (unplaced > 1 && !this.ranks.includes(0)) return null;
    return this.ranks.map((rank) => rank ?? this.firstFreePlace);
  }

  toggle(index, place) {
    this.ranks[index] = this.ranks[index] === place ? null : place;
    if (this.ranks[index] !== null) this.lastPlace = place;
  }

  // A number key takes an answer's place away, or gives it the first free one.
  press(index, tied) {
    if (index >= this.ranks.length) return;
    const tie = tied && this.ranks.includes(this.lastPlace) ? this.lastPlace : null;
    this.toggle(index, this.ranks[index] ?? tie ?? this.firstFreePlace);
  }
}

function stored() {
  return JSON.parse(localStorage.getItem("drafts") ?? "[]");
}
