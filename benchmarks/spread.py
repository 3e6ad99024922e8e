"""One report from several runs of a suite."""

import re

NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")
MET, MISSED = "met)", "MISSED)"


def merged_word(words):
    """A number that differs between the runs becomes its median, with the least and the greatest in brackets. Of an
    even number of runs, the lower of the middle two counts as the median."""
    if len(set(words)) == 1:
        return words[0]
    if set(words) == {MET, MISSED}:
        return f"met in {words.count(MET)} of {len(words)})"
    pieces = [NUMBER.split(word) for word in words]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return "|".join(words)
    merged = list(pieces[0])
    for at in range(1, len(merged), 2):
        numbers = sorted((each[at] for each in pieces), key=float)
        if numbers[0] != numbers[-1]:
            merged[at] = f"{numbers[(len(numbers) - 1) // 2]}[{numbers[0]}..{numbers[-1]}]"
    return "".join(merged)


def merged_text(texts):
    words = [text.split(" ") for text in texts]
    if len(set(map(len, words))) > 1:
        return " | ".join(texts)
    return " ".join(map(merged_word, zip(*words, strict=True)))


def merged_report(runs):
    """Each run is a list of figures, and a figure is a label and a text."""
    return [tuple(map(merged_text, zip(*figures, strict=True))) for figures in zip(*runs, strict=True)]
