// Describing a page, and changing the document to match. Elements that stay are kept, and with
// them the focus, a selection and what has been typed. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";

// `tag` may carry classes, as in "td.number". Siblings with a `key` are matched by it.
export function h(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const first = children[0];
  const hasProps = first?.constructor === Object && !first.isNode;
  const { key, ...props } = hasProps ? children.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return { isNode: true, name, key, props, children: shown };
}

function setProp(element, name, value) {
  if (name.startsWith("on") || name === "checked") {
    element[name] = value;
  } else if (name === "value") {
    if (element.value !== (value ?? "")) element.value = value ?? "";
  } else if (name === "style") {
    element.style.cssText = value ?? ""; // The content security policy forbids the attribute.
  } else if (value === undefined || value === null || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value);
  }
}

function create(node, parent) {
  if (!node.isNode) return document.createTextNode("");
  const isSvg = node.name === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, node.name) : document.createElement(node.name);
}

function update(element, node) {
  if (!node.isNode) {
    if (element.data !== String(node)) element.data = node;
    return;
  }
  patch(element, node.children); // A select needs its options before its value.
  const before = element.lastProps ?? {};
  for (const name in { ...before, ...node.props }) {
    if (before[name] !== node.props[name]) setProp(element, name, node.props[name]);
  }
  element.lastProps = node.props;
}

export function patch(parent, nodes) {
  const counts = new Map();
  const keys = nodes.map((node) => {
    const kind = node.isNode ? `${node.name} ${node.key ?? ""}` : "text";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return `${kind} ${counts.get(kind)}`;
  });
  const wanted = new Set(keys);
  const kept = new Map();
  for (const child of [...parent.childNodes]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else child.remove();
  }
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    const element = kept.get(keys[index]) ?? create(node, parent);
    element.key = keys[index];
    if (element === next) next = next.nextSibling;
    else parent.insertBefore(element, next);
    update(element, node);
  });
}

export function render(root, ...nodes) {
  const focused = document.activeElement;
  patch(root, h("div", nodes).children);
  // Moving a row takes the focus from it.
  if (focused?.isConnected && document.activeElement !== focused) {
    focused.focus({ preventScroll: true });
  }
}
