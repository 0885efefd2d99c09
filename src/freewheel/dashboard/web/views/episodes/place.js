// How far a list of episodes is scrolled. The browser's history keeps it, for a reload and for going back.

const SAVE_MILLISECONDS = 150;
/** A running run adds episodes above the place. Past this many, it isn't looked for any further. */
const MOST_NEW_ROWS = 2000;

export class Place {
  #timer = null;
  #saved;
  #wasVisible = false;

  /** `entries` maps each episode's key to its row, and grows as the list is loaded. */
  constructor(name, scroller, entries) {
    Object.assign(this, { name, scroller, entries });
    this.#saved = this.#inHistory();
    scroller.addEventListener("scroll", () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.saveNow(), SAVE_MILLISECONDS);
    });
  }

  needsMoreRows() {
    if (!this.#saved) return false;
    const { key, index, rows } = this.#saved;
    const now = [...this.entries.keys()].indexOf(key);
    return this.entries.size < rows + (now < 0 ? MOST_NEW_ROWS : now - index);
  }

  /** Call it after each drawing. A new address takes over the place, and an old one brings its own. */
  restore() {
    const own = this.#inHistory();
    this.#saved = own ?? this.#saved;
    const entry = this.entries.get(this.#saved?.key);
    // A list that is in view moves only for an old address, and not while it is being scrolled.
    const mayMove = !this.#wasVisible || (own && !this.#timer);
    this.#wasVisible = this.#isVisible();
    if (entry && mayMove && this.#wasVisible)
      this.scroller.scrollTop += this.#offsetOf(entry) - this.#saved.offset;
    this.#save();
  }

  saveNow() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#save();
  }

  forget() {
    clearTimeout(this.#timer);
    history.replaceState(null, "");
  }

  /** A narrow window hides the list while an episode is read. The place from before then stays. */
  #save() {
    if (!this.scroller.isConnected) return;
    if (this.#isVisible()) this.#saved = this.#measure();
    const state = { list: this.name, place: this.#saved };
    if (JSON.stringify(state) !== JSON.stringify(history.state)) history.replaceState(state, "");
  }

  /** Null at the top, which after a reload shows the newest episodes. */
  #measure() {
    if (!this.scroller.scrollTop) return null;
    const rows = [...this.entries];
    const index = rows.findIndex(([, entry]) => this.#offsetOf(entry) + entry.offsetHeight > 0);
    if (index < 0) return null;
    const [key, entry] = rows[index];
    return { key, index, offset: this.#offsetOf(entry), rows: rows.length };
  }

  #inHistory() {
    return history.state?.list === this.name ? history.state.place : null;
  }

  #isVisible() {
    return this.scroller.clientHeight > 0;
  }

  #offsetOf(entry) {
    return entry.getBoundingClientRect().top - this.scroller.getBoundingClientRect().top;
  }
}
