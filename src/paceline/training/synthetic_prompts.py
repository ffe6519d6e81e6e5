"""Has the target write the training prompts when the user gives no data set.

A chat model that is given the start of a user's turn writes the rest (Xu et al., Magpie, arXiv 2406.08464). Varied
openings, and random words from its vocabulary, keep it from writing the same few prompts again and again.
"""

import random
from collections import deque
from functools import partial

from paceline.errors import OptionError
from paceline.loader.tokenizer import Tokenizer
from paceline.training.examples import THINKING_FRACTION, Example, PromptStub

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
_UNFINISHED_ENDINGS = (":", ",")  # a prompt about a text that ends in one of these is completed by the target
# These fractions of the prompts are about an earlier answer and about a word. The rest start from `_OPENINGS`.
_TEXT_FRACTION = 0.2
_WORD_FRACTION = 0.45
_MAX_PROMPT_TOKENS = 80
_MAX_ANSWER_TOKENS = 320
_TEMPERATURES = (0.0, 0.6, 0.8, 1.0)


class SyntheticPrompts:
    """Makes the example, or the prompt stub, that has a given id."""

    def __init__(self, tokenizer: Tokenizer, context: int, seed: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._seed = seed
        self._recent_answers: deque[str] = deque(maxlen=64)  # the texts for `_ABOUT_A_TEXT`
        pieces = (tokenizer.decode([token]) for token in sorted(tokenizer.vocabulary))
        words = [piece for piece in pieces if piece.strip().isalpha()]
        # Most tokenizers mark a word's start with a space.
        self._words = [word[1:] for word in words if word[0] == " " and len(word) > 4] or words or ["a"]

    def __call__(self, example_id: int) -> Example | PromptStub | None:
        """Returns None if the prompt would leave no space in the context for an answer."""
        rng = random.Random(f"{self._seed} {example_id}")
        kind = rng.random()
        word = rng.choice(self._words)
        temperature = rng.choice(_TEMPERATURES)
        if not self._tokenizer.chat_template:
            return self._example(self._tokenizer.encode(word.capitalize()), temperature or 1.0)
        make_example = partial(self._chat_example, temperature, rng.random() < THINKING_FRACTION)
        if kind < _TEXT_FRACTION and self._recent_answers:
            num_texts = min(len(self._recent_answers), rng.choice((1, 1, 2)))
            text = "\n\n".join(rng.sample(self._recent_answers, num_texts))
            opening = rng.choice(_ABOUT_A_TEXT).format(text)
            if not opening.endswith(_UNFINISHED_ENDINGS):
                return make_example(opening)
        elif kind < _TEXT_FRACTION + _WORD_FRACTION:
            opening = rng.choice(_ABOUT_A_WORD).format(word)
        else:
            opening = rng.choice(_OPENINGS)
        arguments = {"add_generation_prompt": False, "continue_final_message": True}
        tokens = self._encode(opening, arguments)
        new_tokens = min(_MAX_PROMPT_TOKENS, (self._context - len(tokens)) // 4)
        if not tokens or new_tokens < 1:
            return None
        return PromptStub(tokens, new_tokens, lambda rest: make_example(opening + rest))

    def _chat_example(self, temperature: float, thinks: bool, prompt: str) -> Example | None:
        return self._example(self._encode(prompt, {"enable_thinking": thinks}), temperature)

    def _example(self, tokens: list[int], temperature: float) -> Example | None:
        new_tokens = min(_MAX_ANSWER_TOKENS, self._context - len(tokens))
        if not tokens or new_tokens < 2:
            return None
        return Example(
            tokens, new_tokens, first_trained=len(tokens), temperature=temperature, on_text=self._recent_answers.append
        )

    def _encode(self, text: str, arguments: dict[str, bool]) -> list[int]:
        """Encodes one user turn. Returns no tokens if the chat template refuses the text that the model wrote."""
        try:
            return self._tokenizer.encode_chat([{"role": "user", "content": text}], arguments)
        except OptionError:
            return []
