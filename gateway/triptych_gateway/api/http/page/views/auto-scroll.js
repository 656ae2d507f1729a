// Keeps the end of a growing list in view, unless the reader has scrolled up.

const NEAR_END_PIXELS = 8;

export class AutoScroll {
  #viewport;
  #isFollowing = true;
  #lastTop = 0;

  constructor(viewport, content) {
    this.#viewport = viewport;
    viewport.addEventListener("scroll", () => this.#noteScroll());
    const observer = new ResizeObserver(() => {
      if (this.#isFollowing) this.follow();
    });
    observer.observe(content);
    observer.observe(viewport); // which shrinks under a phone's keyboard
  }

  follow() {
    this.#isFollowing = true;
    this.#viewport.scrollTop = this.#viewport.scrollHeight;
    this.#lastTop = this.#viewport.scrollTop;
  }

  /** Being away from the end is not enough to stop, since the list may just have grown. */
  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#viewport;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) this.#isFollowing = true;
    else if (scrollTop < this.#lastTop) this.#isFollowing = false;
    this.#lastTop = scrollTop;
  }
}
