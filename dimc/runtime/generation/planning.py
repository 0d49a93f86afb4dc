"""Decides which requests run, and which of their tokens the next step takes. Nothing here touches a device."""

from collections import deque

from dimc.format.caches import PAGE_SIZE
from dimc.runtime.caches.pages import pages_for
from dimc.runtime.generation.drafts import Drafter, Drafts
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.stepping import StepFunction

# How many tokens each request feeds.
Plan = dict[GenerationRequest, int]
# Each step reads all weights once, so few steps are cheaper than many.
_CHUNKS_PREFILLED_WHOLE = 4
_CHUNKS_PER_STEP = 8
_MOST_PROMPT_TOKENS = 8192  # In a step, unless a chunk has more.
_MOST_SCORED = 128  # The most tokens of prompts whose logits one step gives.
_MOST_FORCED = 16  # The most tokens that a constraint forces in one step, as guesses that are always right.
_LONE_REQUESTS = 16  # After this many in a row, the next is expected to run alone too.


def most_prompt_tokens(chunk_tokens: int) -> int:
    """Return how many tokens of short prompts one step prefills at most."""
    return min(_CHUNKS_PER_STEP * chunk_tokens, max(_MOST_PROMPT_TOKENS, chunk_tokens))


class Planner:
    """Chooses the requests and the tokens of each step.

    Requests begin in order, when their prompts fit. If pages run out later, the youngest is preempted.

    It waits again, and then prefills all its tokens once more. A prompt takes over the full pages that others have
    filled with the same tokens. Neither changes a result: a token's bits depend neither on its batch nor on how its
    stream was cut into chunks.
    """

    def __init__(
        self,
        step: StepFunction,
        max_rows: int,
        chunk_tokens: int,
        lone_chunk: int,
        shares_pages: bool,
        drafter: Drafter | None,
        free_rows: int,
    ) -> None:
        """Start with no requests.

        While requests come one at a time, their prompts are prefilled in chunks of `lone_chunk` tokens. A step's fixed
        cost is that of `free_rows` rows.
        """
        self.waiting: deque[GenerationRequest] = deque()
        self.running: list[GenerationRequest] = []  # The oldest first.
        self.steps = 0
        self.preemptions = 0
        self._step = step
        self._allocator = step.allocator
        self._max_rows = min(max_rows, step.most_rows)
        self._chunk_tokens = int(min(chunk_tokens, step.longest_row))
        self._lone_chunk = int(min(lone_chunk, step.longest_row))
        self._lone_requests = _LONE_REQUESTS
        self._shares_pages = shares_pages
        self._drafter = drafter
        self._free_rows = free_rows

    def next_step(self) -> Plan:
        """Admit waiting requests, plan the next step's tokens, and reserve their pages by preempting if need be."""
        self._admit()
        plan = {each: 1 for each in self.running if each.feeds_one_token}
        if len(plan) < len(self.running):
            plan |= self._prompts([each for each in self.running if each not in plan])
        preemptions = self.preemptions
        for request in [
            each for each in self.running if plan.get(each, 0) > each.block_table.room and self._step.pools.is_paged
        ]:
            while (
                request.is_running
                and not self._allocator.reserve(request.block_table, plan[request])
                and len(self.running) > 1
            ):
                self._preempt(self.running[-1])
        self.steps += 1
        return plan if preemptions == self.preemptions else {each: plan[each] for each in plan if each.is_running}

    def drafts(self, plan: Plan) -> Drafts:
        """Return the draft tokens for a step that only decodes, and reserve their pages."""
        if not self._drafter or not self._step.is_rewindable or not all(each.is_decoding for each in plan):
            return {}
        budget = self._step.most_rows - len(plan)
        drafts = {}
        proposed = {**self._proposed(plan)}
        for request in plan:
            if request.constraint and (
                forced := request.constraint.forced()[: int(min(request.tokens_left - 1, _MOST_FORCED))]
            ):
                proposed[request] = forced
        for request, draft in proposed.items():
            if len(draft) <= budget and self._allocator.reserve(request.block_table, 1 + len(draft)):
                drafts[request] = draft
                budget -= len(draft)
        return drafts

    def _proposed(self, plan: Plan) -> Drafts:
        return self._drafter.propose([*plan], len(plan) / (len(plan) + self._free_rows)) if self._drafter else {}

    @property
    def is_anyone_due(self) -> bool:
        """Whether a request waits, and the batch has a row for it."""
        return bool(self.waiting) and len(self.running) < self._max_rows

    def repeats(self, plan: Plan) -> bool:
        """Return whether the decode step in flight is to be followed by another for the same requests.

        If so, their pages for it are reserved.
        """
        if self.is_anyone_due or len(self.running) != len(plan) or self._proposed(plan):
            return False
        for request in plan:
            is_ending = request.tokens_left < 2 or request.generation._is_cancelled
            if is_ending or not self._allocator.reserve(request.block_table, 2):
                return False
        return True

    def settle(self, request: GenerationRequest, earlier: int, in_flight: int = 0) -> None:
        """Publish the pages that a step has filled beyond its `earlier` tokens.

        Those left empty are freed, unless they are for the request's tokens that are `in_flight`.
        """
        block_table = request.block_table
        first = earlier // PAGE_SIZE
        end = request.computed // PAGE_SIZE
        if first < end and self._shares_pages and self._step.is_rewindable:
            for page in range(first, end):
                self._allocator.publish(block_table, page, request.digest(page))
        self._allocator.trim(block_table, in_flight)

    def remove(self, request: GenerationRequest) -> None:
        if not request.is_running:
            self.waiting.remove(request)
            return
        self._allocator.release(request.block_table)
        self.running.remove(request)
        request.is_running = False
        if self._drafter:
            self._drafter.forget(request)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_rows and self._fits(self.waiting[0]):
            request = self.waiting.popleft()
            request.block_table = self._allocator.new_table()
            request.is_running = True
            request.last_step = self.steps
            self.running.append(request)
            self._lone_requests = self._lone_requests + 1 if len(self.running) == 1 else 0
            self._adopt_pages(request)

    def _fits(self, request: GenerationRequest) -> bool:
        """Return whether the cache can take the request's prompt.

        A page to spare for each of the others keeps it from being preempted at once.
        """
        promised = sum(each.block_table.missing_pages(each.uncomputed) + 1 for each in self.running)
        return not self._step.pools.is_paged or self._allocator.pages.can_allocate(
            promised + pages_for(request.uncomputed)
        )

    def _adopt_pages(self, request: GenerationRequest) -> None:
        """Let a request take over cached pages of its prompt.

        Its last token is always computed, since no page holds the logits after it.
        """
        earlier = request.computed
        if self._shares_pages and self._step.is_rewindable and not request.is_scoring:
            self._allocator.adopt(request.block_table, request.digest, (len(request.tokens) - 1) // PAGE_SIZE)
            request.computed = request.block_table.position
        if not request.was_preempted:
            request.generation.cached_tokens += request.computed - earlier

    @property
    def _may_split_rows(self) -> bool:
        """Whether a stream's tokens may be several rows of one step. Only a first step shows that."""
        return self._step.is_rewindable and self.steps > 0

    def _prompts(self, prefilling: list[GenerationRequest]) -> Plan:
        """Plan the step's prefill, in which the prompts take turns.

        A step prefills short ones whole, or else one chunk of a long one, and so is soon over.
        """
        plan: Plan = {}
        budget = most_prompt_tokens(self._chunk_tokens)
        chunk = self._lone_chunk if self._lone_requests >= _LONE_REQUESTS else self._chunk_tokens
        longest = min(_CHUNKS_PREFILLED_WHOLE * self._chunk_tokens, self._step.longest_row)
        scored = int(min(_MOST_SCORED, self._step.most_rows - len(self.running) + 1)) if self._may_split_rows else 1
        for request in sorted(prefilling, key=lambda each: (each.last_step, each.computed)):
            self._adopt_pages(request)
            if request.source_length:  # An encoder cannot be prefilled in chunks.
                if request.source_length < budget or not plan:
                    plan[request] = request.source_length + 1
                    budget -= plan[request]
            elif request.is_scoring:
                if count := min(request.uncomputed, budget, scored, chunk * _CHUNKS_PREFILLED_WHOLE):
                    plan[request] = count
                    budget -= count
                    scored = scored - count if self._may_split_rows else scored
            elif request.uncomputed <= min(budget, longest):
                plan[request] = request.uncomputed
                budget -= request.uncomputed
            elif not plan:
                plan[request] = min(request.uncomputed, chunk)
                break
        for request in plan:
            request.last_step = self.steps + 1
        return plan

    def _preempt(self, request: GenerationRequest) -> None:
        self.remove(request)
        request.computed = 0
        request.was_preempted = True
        self.waiting.appendleft(request)
        self.preemptions += 1
