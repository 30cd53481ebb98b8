// Changes nodes in place to look like others. What stays the same is not touched, so a selection in it survives.

function patchText(node, text) {
  let same = 0;
  while (same < node.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length - same, text.slice(same));
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted) || node.nodeName === "BUTTON") return; // a button's label may say that it has copied
  if (node instanceof Text && wanted instanceof Text) patchText(node, wanted.data);
  else if (node.cloneNode().isEqualNode(wanted.cloneNode())) patchChildren(node, [...wanted.childNodes]);
  else node.replaceWith(wanted);
}

/** Leaves the children before `start` as they are. */
export function patchChildren(parent, wanted, start = 0) {
  while (parent.childNodes.length > start + wanted.length) parent.lastChild.remove();
  wanted.forEach((each, at) => {
    const node = parent.childNodes[start + at];
    if (node) patch(node, each);
    else parent.append(each);
  });
}
