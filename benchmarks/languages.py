"""Measures the default drafter against no drafter, on short answers in languages that it hardly writes.

python -m benchmarks.languages HuggingFaceTB/SmolLM3-3B --options '{"quantization": "int8"}'
"""

import argparse
import json
from contextlib import closing
from dataclasses import replace

from benchmarks.timed_steps import timed_steps
from paceline import SamplingParams
from paceline.bench.timing import Decoded
from paceline.build import assemble, build
from paceline.config import EngineOptions
from paceline.utils.alternation import alternate

_QUESTIONS = {
    "Thai": "ช่วยอธิบายอย่างละเอียดว่าทำไมท้องฟ้าถึงเป็นสีฟ้า",
    "Japanese": "日本の四季と、それぞれの季節の行事について詳しく説明してください。",
    "Russian": "Подробно объясни, как пчёлы делают мёд и зачем он им нужен.",
    "German": "Erkläre ausführlich, warum der Himmel blau ist und die Sonne am Abend rot erscheint.",
    "English": "Explain in detail how vaccines train the immune system.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--languages", nargs="+", choices=_QUESTIONS, default=list(_QUESTIONS)[:4], help="in order")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()
    options = EngineOptions(quiet=True, **arguments.options)
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    with closing(build(arguments.model, options)) as drafting:
        plain = assemble(drafting.loaded, replace(options, draft=("none",)))
        for language in arguments.languages:
            chat = [{"role": "user", "content": _QUESTIONS[language]}]
            prompt = plain.input_processor.encode_chat(chat, {"enable_thinking": False})
            steps: list[list[Decoded]] = [[], []]
            pairs = zip((plain, drafting), steps, strict=True)
            runs = [timed_steps(runtime, prompt, params, own) for runtime, own in pairs]
            list(alternate(dict(enumerate(runs))))
            without, drafted = (Decoded.total(own).rate for own in steps)
            print(f"{language}: {drafted:.2f} tokens/s, {drafted / without:.2f} of no drafter", flush=True)


if __name__ == "__main__":
    main()
