"""Prompts that differ in language, length and form, since a fault may show in only one."""

_SHORT = (
    "Explain why the sea is salty, in three sentences.\nAnswer:",
    "The history of the printing press begins",
    'def merge_sorted(left, right):\n    """Merge two sorted lists."""\n',
    "Write a SQL query that finds the five customers who spent most last year.\nSELECT",
    "A train covers 217 km in 1 hour and 45 minutes. What is its mean speed? Work step by step.\nAnswer:",
    'Return JSON with the keys "city", "country" and "river" for three European capitals.',
    "Écris un court poème sur l'automne à Montréal.",
    "请用两句话介绍一下茶的历史。",
    "Переведи на английский: «Завтра будет дождь, возьми зонт».",
    "Reply to this message:\t🦜  hello!!  how r u?? 🙂\n\n",
    "1, 1, 2, 3, 5, 8, 13, 21,",
)


def usual_prompts() -> list[str]:
    """The last has about 1,500 tokens, which tries positions and windows."""
    ledger = "".join(f"Crate {number} weighs {number * 37 % 101} kg.\n" for number in range(1, 121))
    return [*_SHORT, f"{ledger}Which crates are heaviest, and what does crate 3 weigh?\nAnswer:"]
