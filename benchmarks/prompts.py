"""What the suites ask of chat models."""

_LETTER = """Dear Ms. Alvarez,

Thank you for you letter of 3 March. We have inspected the water wheel at the old mill, and we found that two of it's \
paddles are rotten and that the main bearing needs to be replaced. The work will take about three weeks, and we could \
began on the first Monday in April. During that time the sluice gate must stay closed, so the pond will be higher then \
usual. Please let us now whether these dates suit you."""

KINDS = {
    "prose": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "code": "Write a Python function that merges two sorted lists into one, with a docstring and an example.",
    "editing": f"Correct the spelling mistakes in this letter, and print the whole letter again.\n\n{_LETTER}",
    "arithmetic": "A mill grinds 48 sacks of wheat a day, and each sack gives 36 kg of flour. How much flour does it "
    "make in 15 days? Work it out step by step.",
}

# Each has a long answer, so that a batch of them stays full.
SIXTEEN = [
    KINDS["prose"],
    KINDS["code"],
    KINDS["arithmetic"],
    "Explain in detail how a water mill turns the flow of a river into flour.",
    "Write a letter to a friend about a long walk in the mountains.",
    "Describe step by step how to bake a loaf of bread.",
    "Write a C function that reverses a linked list, and explain it.",
    "Compare trains and planes for a trip of 500 km, in several paragraphs.",
    "Explain to a child, at length, why the sky is blue.",
    "Write a poem of four stanzas about the first snow.",
    "List ten things to pack for a week of camping, each with a reason.",
    "Tell the history of the printing press in a few paragraphs.",
    "Write an SQL query for the five best customers of a shop, and explain each clause.",
    "Plan three days in Lisbon for a family with two children.",
    "Explain what a hash table is, with an example.",
    "Write a dialogue between a baker and a customer who cannot decide.",
]


def chat(text):
    return [{"role": "user", "content": text}]
