"""Decides which requests run, and which of their tokens the next step takes. Nothing here touches a device."""

from collections import deque

from dimc.runtime.caches.pages import PageTable, pages_for
from dimc.runtime.generation.requests import GenerationRequest

# How many tokens each request feeds.
Plan = dict[GenerationRequest, int]
# Each step reads all weights once, so few steps are cheaper than many.
_CHUNKS_READ_WHOLE = 4
_CHUNKS_PER_STEP = 8


class Planner:
    """Requests begin in order, when their prompts fit. If pages run out later, the youngest is preempted.

    It waits again, and then reads all its tokens as a prompt. That changes no result: a token's bits depend neither on
    its batch nor on how its stream was cut into chunks.
    """

    def __init__(self, table: PageTable, is_paged: bool, max_rows: int, chunk_tokens: int, longest_row: float) -> None:
        self.waiting: deque[GenerationRequest] = deque()
        self.running: list[GenerationRequest] = []  # The oldest first.
        self.steps = 0
        self.preemptions = 0
        self._table = table
        self._is_paged = is_paged
        self._max_rows = max_rows
        self._chunk_tokens = int(min(chunk_tokens, longest_row))
        self._longest_row = longest_row

    def next_step(self) -> Plan:
        self._admit()
        plan = {each: 1 for each in self.running if each.unfed == 1} | self._prompts()
        for request in [each for each in self.running if each in plan and self._is_paged]:
            while request.lease and not self._table.reserve(request.lease, plan[request]) and len(self.running) > 1:
                self._preempt(self.running[-1])
        self.steps += 1
        for request in plan:
            request.last_step = self.steps
        return {request: count for request, count in plan.items() if request.lease}

    def remove(self, request: GenerationRequest) -> None:
        if request.lease:
            self._table.release(request.lease)
            request.lease = None
            self.running.remove(request)
        else:
            self.waiting.remove(request)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_rows and self._fits(self.waiting[0]):
            request = self.waiting.popleft()
            request.lease = self._table.lease()
            request.last_step = self.steps
            self.running.append(request)

    def _fits(self, request: GenerationRequest) -> bool:
        """A page to spare for each of the others keeps it from being preempted at once."""
        promised = sum(each.lease.missing_pages(each.unfed) + 1 for each in self.running if each.lease)
        return not self._is_paged or self._table.has_room(promised + pages_for(request.unfed))

    def _prompts(self) -> Plan:
        """Prompts take turns. A step reads short ones whole, or else one chunk of a long one, and so is soon over."""
        plan: Plan = {}
        room = _CHUNKS_PER_STEP * self._chunk_tokens
        longest = min(_CHUNKS_READ_WHOLE * self._chunk_tokens, self._longest_row)
        reading = [each for each in self.running if each.unfed > 1]
        for request in sorted(reading, key=lambda each: (each.last_step, each.fed)):
            if request.unfed <= min(room, longest):
                plan[request] = request.unfed
                room -= request.unfed
            elif not plan:
                return {request: self._chunk_tokens}
        return plan

    def _preempt(self, request: GenerationRequest) -> None:
        self.remove(request)
        request.fed = 0
        self.waiting.appendleft(request)
        self.preemptions += 1
