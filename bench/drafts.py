"""What drafts gain and cost with real weights, against `--draft none`.

    python bench/drafts.py HuggingFaceTB/SmolLM2-135M-Instruct --device cuda

The two settings answer in turn. A rate is that of a whole call of `LLM.generate`, after a first call
has compiled the programs and cached the prompt. The gain is the median over the pairs of calls.
"""

import argparse
import statistics
import time
from typing import NamedTuple

from headrace import LLM

CODE = '''def read_orders(path):
    """Returns the orders of a file, which has one on each line."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            fields = line.rstrip().split(",")
            if len(fields) != 4:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, product, count, price = fields
            orders.append(Order(customer, product, int(count), float(price)))
    return orders


def totals_by_customer(orders, discount=0.0):
    """Adds up what each customer owes."""
    totals = {}
    for order in orders:
        amount = order.count * order.price * (1 - discount)
        totals[order.customer] = totals.get(order.customer, 0.0) + amount
    return totals


def print_report(totals, limit=10):
    """Prints the customers who owe the most."""
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, amount in ranked[:limit]:
        print(f"{customer:30} {amount:12.2f}")
    print(f"{len(ranked)} customers owe {sum(totals.values()):.2f} in all")
'''
TEXT = (
    "A water mill takes its power from the fall of a stream. A weir raises the level of the water, and a "
    "channel called the headrace leads it to the wheel. There a gate lets the miller choose how much of it "
    "flows. An overshot wheel is turned by the weight of the water in its buckets, and an undershot wheel by"
    " the push of the current against its paddles. The first needs a fall of several metres, but wastes much"
    " less. Gears carry the motion to the upper stone, which turns about a hundred times a minute above the "
    "lower one. Grain runs into the eye of the stone, is cut between the furrows, and leaves at the rim as "
    "meal. Below the wheel, the tailrace returns the water to the stream. In a flood it backs up and slows "
    "the wheel, and in a dry summer the pond may hold enough for only a few hours of work each day."
)
THINGS = ("a lighthouse", "a desert", "a violin", "a glacier", "a market", "a comet", "a bridge", "a forest")
FORMS = ("story", "poem", "letter", "speech", "riddle", "diary entry", "news report", "lesson")


class Task(NamedTuple):
    prompts: list[str]
    temperature: float
    most_tokens: int


# Prose is sampled, since a small model's greedy answers repeat themselves, which would flatter lookup.
TASKS = {
    "copying code": Task([f"```python\n{CODE}```\n\nRepeat the code above exactly."], 0, 400),
    "editing code": Task([f"```python\n{CODE}```\n\nAdd type hints to the code above."], 0, 400),
    "quoting text": Task([f"{TEXT}\n\nRepeat the text above word for word."], 0, 400),
    "a story": Task(["Write a story about a lighthouse keeper who finds a message in a bottle."], 0.8, 300),
    "an explanation": Task(["Explain why the sky is blue."], 0.8, 300),
    "64 at once": Task(
        [f"Write a long {form} about {thing}." for form in FORMS for thing in THINGS], 0.8, 100
    ),
}


class Call(NamedTuple):
    tokens_per_s: float
    tokens: int
    tokens_per_step: float


def time_call(llm: LLM, task: Task) -> Call:
    """Several answers all run to their limit, so that the batch stays full as a busy server's does."""
    start = time.perf_counter()
    answers = llm.generate(
        task.prompts,
        max_tokens=task.most_tokens,
        temperature=task.temperature,
        seed=1,
        ignore_eos=len(task.prompts) > 1,
    )
    seconds = time.perf_counter() - start
    tokens = sum(len(answer.output_ids) for answer in answers)
    return Call(tokens / seconds, tokens, tokens / sum(answer.steps + 1 for answer in answers))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    both = [
        LLM(options.model, device=options.device, threads=options.threads, max_context=1024, draft=draft)
        for draft in ("none", options.draft)
    ]
    print(
        f"{'':15} {'tokens':>7} {'none, /s':>9} {'drafts, /s':>11} {'a step':>7} {'gain':>7}  least to most"
    )
    for name in options.only:
        pairs = [[time_call(llm, TASKS[name]) for llm in both] for _ in range(1 + options.repeats)][1:]
        plain, drafted = (statistics.median_low(calls) for calls in zip(*pairs, strict=True))
        gains = [own.tokens_per_s / other.tokens_per_s for other, own in pairs]
        print(
            f"{name:15} {drafted.tokens:7} {plain.tokens_per_s:9.1f} {drafted.tokens_per_s:11.1f}"
            f" {drafted.tokens_per_step:7.2f} {statistics.median(gains):7.3f}"
            f"  {min(gains):.3f} to {max(gains):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
