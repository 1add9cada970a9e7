// The server parses Markdown into steps, and these few kinds of element are made of them.
import { copyButton, element, row } from "./elements.js";
import { ask } from "./server.js";

const TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|em|strong|s|table|thead|tbody|tr|t[hd])$/;

function opened(step) {
  if (step.tag === "a" && /^(https?|mailto):/i.test(step.href)) {
    return element("a", { href: step.href, title: step.href, target: "_blank", rel: "noreferrer" });
  }
  const made = element(TAGS.test(step.tag) ? step.tag : "span");
  if (step.start !== undefined) made.start = step.start;
  if (step.style) made.style.textAlign = step.style.replace("text-align:", "");
  return made;
}

function leaf({ type, text, info, src }) {
  if (type === "fence" || type === "code_block") {
    const code = text.replace(/\n$/, "");
    const head = row(element("span", {}, info.split(" ")[0]), copyButton(code));
    return element("div", { className: "code" }, head, element("pre", {}, element("code", {}, code)));
  }
  if (type === "code_inline") return element("code", {}, text);
  if (type === "image") return `![${text}](${src})`; // Showing it would load its address.
  if (type === "hr") return element("hr");
  return type.endsWith("break") ? element("br") : text;
}

function build(steps) {
  const open = [document.createDocumentFragment()];
  for (const step of steps) {
    if (step.nesting < 0) open.pop();
    else if (step.nesting === 0) open.at(-1).append(leaf(step));
    else {
      const made = opened(step);
      open.at(-1).append(step.tag === "table" ? element("div", { className: "table" }, made) : made);
      open.push(made);
    }
  }
  return open[0];
}

const plain = (text) => element("p", { className: "plain" }, text);

// Gives a function that shows a text in `target`. Parsing takes the server a tenth of its time at most.
export function markdownIn(target) {
  let wanted = "", shown = "", busy = false;
  return async (text) => {
    wanted = text;
    if (busy) return;
    if (!shown && text) target.replaceChildren(plain(text));
    for (busy = true; shown !== wanted; ) {
      const start = performance.now();
      shown = wanted;
      const steps = await ask("page/markdown", { text: shown }).then((r) => r.json()).catch(() => null);
      target.replaceChildren(steps ? build(steps) : plain(shown));
      await new Promise((go) => setTimeout(go, Math.max(80, 9 * (performance.now() - start))));
    }
    busy = false;
  };
}
