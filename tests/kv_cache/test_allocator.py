"""Page accounting, against a model of what each slot holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from paceline.kv_cache.allocator import KvState, PageAllocator

PAGES = 10
# Few distinct pages, so that prefixes are often shared.
TEXTS = st.lists(st.sampled_from([[1] * 16, [2] * 16, [3] * 5]), min_size=1, max_size=4).map(
    lambda parts: [token for part in parts for token in part]
)


class PagerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.allocator = PageAllocator(PAGES, prefix_caching=True)
        self.live = []
        self.contents = {}  # (page, offset) -> the text up to the token whose KV is there

    def write(self, state, position, value):
        page = state.pages[position // 16]
        assert sum(page in other.pages for other, _ in self.live) == 1
        self.contents[page, position % 16] = value

    @rule(tokens=TEXTS)
    def admit(self, tokens):
        state, before = KvState(), self.allocator.pool.available
        if self.allocator.admit(state, tokens):
            assert state.computed < len(tokens) <= 16 * len(state.pages)
            self.live.append((state, tokens))
        else:
            assert (state.pages, self.allocator.pool.available) == ([], before)
            assert len(tokens) > 16 * before

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99), rows=st.integers(1, 40), drafts=st.integers(0, 20), exact=st.booleans())
    def step(self, pick, rows, drafts, exact):
        state, tokens = self.live[pick % len(self.live)]
        end = state.computed + rows
        if not self.allocator.resize(state, max(end + drafts, len(tokens))):
            return
        tokens.extend([1] * (end - len(tokens)))
        for position in range(state.exact if exact else state.computed, end + drafts):
            self.write(state, position, tokens[: position + 1] if exact and position < end else "inexact")
        state.computed, state.exact = end, end if exact else state.exact
        self.allocator.resize(state, len(tokens))
        self.allocator.publish(state, tokens)

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def release(self, pick):
        self.allocator.release(self.live.pop(pick % len(self.live))[0])

    @invariant()
    def every_page_is_accounted_for(self):
        held = Counter(page for state, _ in self.live for page in state.pages)
        assert set(held) <= set(range(PAGES))
        assert (self.allocator.pool.held, self.allocator.pool.available) == (len(held), PAGES - len(held))

    @invariant()
    def exact_slots_hold_their_own_text(self):
        for state, tokens in self.live:
            for position in range(state.exact):
                assert self.contents[state.pages[position // 16], position % 16] == tokens[: position + 1]


TestPager = PagerMachine.TestCase
TestPager.settings = settings(max_examples=150, stateful_step_count=40)


def cached_tokens(allocator, tokens):
    """Runs a request, and tells how much of it the cache had."""
    state = KvState()
    assert allocator.admit(state, tokens)
    cached, state.exact = state.computed, len(tokens)
    allocator.publish(state, tokens)
    allocator.release(state)
    return cached


def test_a_hit_needs_the_whole_prefix_and_leaves_a_token_to_compute():
    allocator = PageAllocator(20, prefix_caching=True)
    first, second = [1] * 16, [2] * 16
    texts = [first + second, first + second, [*first, *second, 9], [*second, *second, 9]]
    assert [cached_tokens(allocator, text) for text in texts] == [0, 16, 32, 0]


def test_the_tail_of_the_oldest_text_is_evicted_first():
    allocator = PageAllocator(5, prefix_caching=True)
    for text in [1] * 32, [2] * 32, [3] * 32:
        cached_tokens(allocator, text)
    assert cached_tokens(allocator, [1] * 17) == 16


def test_caching_can_be_turned_off():
    allocator = PageAllocator(5, prefix_caching=False)
    assert [cached_tokens(allocator, [1] * 40) for _ in range(2)] == [0, 0]
