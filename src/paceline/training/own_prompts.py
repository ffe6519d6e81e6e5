"""With no data set, the target writes its own prompts.

A chat model that is given the start of a user's turn writes the rest (Xu et al., Magpie, arXiv 2406.08464). Openings,
and words from its vocabulary, keep it from writing the same few again and again.
"""

import random
from collections import deque
from functools import partial

from paceline.errors import OptionError
from paceline.loader.tokenizer import Tokenizer
from paceline.training.examples import THINKING_SHARE, Example, Preamble

_OPENINGS = (
    *("What", "How", "Why", "Who", "When", "Which", "Can you", "I", "My", "Please", "Given", "If", "A", "The"),
    *("Write a", "Create a", "Explain", "Describe", "List", "Compare", "Suggest", "Imagine", "You are", "Translate"),
    *("Solve", "Calculate", "Find the", "How many", "Write a function", "Write a program", "Implement", "Fix"),
)
_ABOUT_A_WORD = (
    *("Tell me about {}", "What is {}", "Explain how {}", "Write a story about {}", "Write an article about {}"),
    *("I need advice on {}", "How does {}", "Write a letter about {}", "Here is a math problem about {}", "{}"),
)
_ABOUT_A_TEXT = (
    *("{}\n\nSummarize this.", "Give the main points of the text below.\n\n{}", "Rewrite this more simply:\n\n{}"),
    *("Read this:\n\n{}\n\nQuestion:", "{}\n\nAccording to the text above,", "Improve this text:\n\n{}"),
)
_LEFT_OPEN = (":", ",")
_TEXT_SHARE, _WORD_SHARE = 0.2, 0.45
_PROMPT_TOKENS, _ANSWER_TOKENS = 80, 320
_TEMPERATURES = (0.0, 0.6, 0.8, 1.0)


class OwnPrompts:
    def __init__(self, tokenizer: Tokenizer, context: int, seed: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._seed = seed
        self._texts: deque[str] = deque(maxlen=64)  # recent answers, to ask about
        pieces = (tokenizer.decode([token]) for token in sorted(tokenizer.vocabulary))
        words = [piece for piece in pieces if piece.strip().isalpha()]
        # Most tokenizers mark a word's start with a space.
        self._words = [word[1:] for word in words if word[0] == " " and len(word) > 4] or words or ["a"]

    def __call__(self, number: int) -> Example | Preamble | None:
        """None if this one leaves no room for an answer."""
        chance = random.Random(f"{self._seed} {number}")
        kind, word, temperature = chance.random(), chance.choice(self._words), chance.choice(_TEMPERATURES)
        if not self._tokenizer.chat_template:
            return self._example(self._tokenizer.encode(word.capitalize()), temperature or 1.0)
        answer = partial(self._answer, temperature, chance.random() < THINKING_SHARE)
        if kind < _TEXT_SHARE and self._texts:
            text = "\n\n".join(chance.sample(self._texts, min(len(self._texts), chance.choice((1, 1, 2)))))
            opening = chance.choice(_ABOUT_A_TEXT).format(text)
            if not opening.endswith(_LEFT_OPEN):
                return answer(opening)
        elif kind < _TEXT_SHARE + _WORD_SHARE:
            opening = chance.choice(_ABOUT_A_WORD).format(word)
        else:
            opening = chance.choice(_OPENINGS)
        arguments = {"add_generation_prompt": False, "continue_final_message": True}
        tokens = self._encode(opening, arguments)
        if not tokens or (room := min(_PROMPT_TOKENS, (self._context - len(tokens)) // 4)) < 1:
            return None
        return Preamble(tokens, room, lambda rest: answer(opening + rest))

    def _answer(self, temperature: float, thinks: bool, prompt: str) -> Example | None:
        return self._example(self._encode(prompt, {"enable_thinking": thinks}), temperature)

    def _example(self, tokens: list[int], temperature: float) -> Example | None:
        if not tokens or (room := min(_ANSWER_TOKENS, self._context - len(tokens))) < 2:
            return None
        return Example(tokens, room, len(tokens), temperature, self._texts.append)

    def _encode(self, text: str, arguments: dict[str, bool]) -> list[int]:
        try:
            return self._tokenizer.encode_chat([{"role": "user", "content": text}], arguments)
        except OptionError:  # a template may refuse what the model wrote
            return []
