// Text enters the page only as text nodes, so nothing in it is ever read as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, more = {}) =>
  element("button", { type: "button", onclick, ...more }, label);

export const row = (...children) => element("div", { className: "row" }, ...children);

// The clipboard's newer interface is missing where the server is reached by plain HTTP.
export function copyButton(text) {
  return button("Copy", ({ target }) => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    target.textContent = document.execCommand("copy") ? "Copied" : "Cannot copy";
    document.removeEventListener("copy", fill);
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}
