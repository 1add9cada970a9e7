// One question and its answer, on the page.
import { button, copyButton, element, row } from "./elements.js";
import { markdownIn } from "./markdown.js";

const ENDS = { stopped: "stopped", length: "cut off by a limit" };
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

function figuresOf({ request, tokens, speed, wait, end }) {
  const parts = [
    request?.model?.split("/").at(-1),
    tokens && `${tokens} tokens`,
    speed && `${Number(speed).toFixed(1)}/s`,
    wait && `first in ${Number(wait).toFixed(1)} s`,
    ENDS[end],
  ];
  return parts.filter(Boolean).join(" · ");
}

function alternativesTo({ token, logprob, top_logprobs: others }) {
  const all = others.some((one) => one.token === token) ? others : [...others, { token, logprob }];
  return all.flatMap((one) => [
    element("code", { className: one.token === token ? "taken" : "" }, JSON.stringify(one.token)),
    element("progress", { value: Math.exp(one.logprob) }),
    element("span", {}, percent(one.logprob)),
  ]);
}

function scoresView(scores) {
  const decoder = new TextDecoder();
  const text = element("p", { className: "tokens" });
  const panel = element("div", { className: "alternatives" }, "Choose a token to see its alternatives.");
  for (const score of scores) {
    const onclick = ({ target }) => {
      text.querySelector(".chosen")?.classList.remove("chosen");
      target.classList.add("chosen");
      panel.replaceChildren(...alternativesTo(score));
    };
    const spelled = decoder.decode(new Uint8Array(score.bytes), { stream: true });
    const token = element("span", { title: percent(score.logprob), onclick }, spelled);
    token.style.setProperty("--doubt", 1 - Math.exp(score.logprob));
    text.append(token);
  }
  return [text, panel];
}

export class TurnView {
  // `actions` has edit(text), regenerate() and replay().
  constructor(turn, actions) {
    this.turn = turn;
    this.actions = actions;
    this.question = element("div", { className: "question" });
    this.reasoning = element("div");
    this.folded = element("details", {}, element("summary", {}, "Reasoning"), this.reasoning);
    this.answer = element("div", { className: "answer" });
    this.scores = element("div", { hidden: true });
    this.verdict = element("span", { className: "verdict" });
    this.footer = row();
    this.showMarkdown = markdownIn(this.answer);
    this.element = element("article", {}, this.question, this.folded, this.answer, this.scores, this.footer);
    this.showQuestion();
    this.showAnswer();
  }

  showQuestion() {
    const { text, files } = this.turn;
    const chips = files.map(({ name, picture }) =>
      picture ? element("img", { src: picture, alt: name }) : element("span", { className: "chip" }, name));
    const edit = button("Edit", () => this.showEditor());
    this.question.replaceChildren(row(...chips), element("p", {}, text), row(edit));
  }

  showEditor() {
    const field = element("textarea", { value: this.turn.text, ariaLabel: "Edited message" });
    const send = button("Send again", () => this.actions.edit(field.value), { className: "filled" });
    this.question.replaceChildren(field, row(button("Cancel", () => this.showQuestion()), send));
    field.focus();
  }

  showAnswer({ growing = false } = {}) {
    const { content = "", reasoning = "", request } = this.turn.answer ?? {};
    this.reasoning.textContent = reasoning;
    this.folded.hidden = !reasoning;
    this.showMarkdown(content);
    if (growing) return this.footer.replaceChildren();
    const scores = button("Probabilities", () => this.toggleScores(scores), { hidden: !request });
    this.footer.replaceChildren(
      element("span", { className: "figures" }, figuresOf(this.turn.answer ?? {})),
      this.verdict,
      copyButton(content),
      button("Regenerate", this.actions.regenerate),
      scores,
    );
  }

  showVerdict(same) {
    this.verdict.textContent = same ? "replayed exactly" : "the replay differs";
    this.verdict.classList.toggle("differs", !same);
  }

  // They would slow every answer down, so they come from a replay.
  async toggleScores(control) {
    if (!this.turn.answer.scores) await this.actions.replay();
    const shows = this.scores.hidden && Boolean(this.turn.answer.scores);
    this.scores.replaceChildren(...(shows ? scoresView(this.turn.answer.scores) : []));
    [this.scores.hidden, this.answer.hidden, control.ariaPressed] = [!shows, shows, shows];
  }
}
