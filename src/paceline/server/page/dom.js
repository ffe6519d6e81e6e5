// Whatever comes from a user or from the server goes into the page as textContent, never as markup.

export const element = (id) => document.getElementById(id);

export function setText(node, text) {
  // Writing the same text again would make a screen reader repeat it.
  if (node.textContent !== text) node.textContent = text;
}

// Keeps the end of `content` in view, except while the user has scrolled back. Returns a function that goes to the end.
export function followEnd(scroller, content) {
  let follows = true, lastTop = 0;
  const toEnd = () => {
    follows = true;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  };
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    follows = isAtEnd || (follows && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  const observer = new ResizeObserver(() => follows && toEnd());
  observer.observe(scroller);
  observer.observe(content);
  return toEnd;
}
