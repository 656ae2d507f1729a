// Makes and changes elements. Strings always become text nodes, and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** Changes only what differs, so a selection survives and a screen reader says nothing twice. */
export function setText(target, text) {
  const node = target.firstChild;
  if (!node || !text.startsWith(node.data)) target.textContent = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}
