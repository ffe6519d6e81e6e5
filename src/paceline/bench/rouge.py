"""ROUGE-L. Words are split as in Google's rouge-score without stemming, except that letters of any script count."""

import re


def rouge_l(candidate: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of words, from 0 to 100."""
    candidate_words, reference_words = (re.findall(r"[^\W_]+", text.lower()) for text in (candidate, reference))
    # lengths[i] is the longest common subsequence of the candidate so far and the first i words of the reference.
    lengths = [0] * (len(reference_words) + 1)
    for word in candidate_words:
        previous = list(lengths)
        for index, other in enumerate(reference_words):
            lengths[index + 1] = previous[index] + 1 if word == other else max(previous[index + 1], lengths[index])
    return 200 * lengths[-1] / max(1, len(candidate_words) + len(reference_words))
