"""One context's work: its cache goes through each codec, and the model is asked on what comes back."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import astuple, replace

from kvcompress.connectors.transformers.batch import divergences
from kvcompress.core.cache import KVCache
from kvcompress.core.tensors import as_integers
from kvcompress.eval.contenders import Contender, Cost
from kvcompress.eval.documents import Retrieved
from kvcompress.eval.engines import Engine, Reply
from kvcompress.eval.journal import digest_of
from kvcompress.eval.results import Answer, Outcome
from kvcompress.eval.tasks import Case, Task
from kvcompress.eval.tasks.drift import Drift

# Restored caches are asked about together, up to this size with their predictions.
_BATCH_BYTES = 2**30


def question_keys(task: Task, case: Case) -> list[str]:
    """Each is equal in two runs only if the model is asked the same, and its reply is read the same way."""
    shared = digest_of(case.context, task.reading, task.new_tokens_for(case))
    return [digest_of(shared, *asked)[:16] for asked in zip(case.prompts, case.gold, strict=True)]


class Trial:
    """With an `earlier` outcome of the same case, the uncompressed run's replies are not written again."""

    def __init__(
        self, engine: Engine, task: Task, case: Case, transfer: Callable[[bytes], float], earlier: Outcome | None
    ) -> None:
        self._engine, self._task, self._case, self._transfer, self._earlier = engine, task, case, transfer, earlier
        self._new_tokens = task.new_tokens_for(case)
        self._cache, self._prefill_seconds = engine.prefill(case.context)
        self._raw_bytes = self._cache.nbytes
        self._references = list(earlier.references) if earlier else []
        self._costs: dict[int, Cost] = {}
        self._answers: dict[int, list[Answer]] = {}

    def outcome(self, key: str, contenders: Sequence[Contender]) -> Outcome:
        """The first contender is the uncompressed run."""
        case, is_drift = self._case, isinstance(self._task, Drift)
        if isinstance(self._task, Drift) and self._task.turns > 1:
            self._chat(contenders)
        elif is_drift:
            self._follow(contenders)
        else:
            self._answer(contenders)
        costs = [self._costs[number] for number in range(1, len(contenders))]
        answers = [self._answers.get(number, self._answers[0]) for number in range(1, len(contenders))]
        if self._earlier:
            return replace(
                self._earlier, costs=[self._earlier.costs[0], *costs], answers=[self._earlier.answers[0], *answers]
            )
        return Outcome(
            key=key,
            tokens=self._cache.tokens,
            raw_bytes=self._raw_bytes,
            prefill_seconds=self._prefill_seconds,
            cut=case.cut,
            cell=case.cell,
            questions=case.questions,
            gold_tokens=list(map(len, self._references if is_drift else case.gold)),
            costs=[replace(self._costs[0], stored_bytes=self._raw_bytes), *costs],  # no headers, so its ratio is 1
            answers=[self._answers[0], *answers],
            question_keys=question_keys(self._task, case),
            references=self._references,
        )

    def _answer(self, contenders: Sequence[Contender]) -> None:
        """Each question on the context alone, with KL over its gold answer."""
        expected = self._uncompressed(self._cache, self._case, self._references) if self._earlier else []
        for batch in self._batches(contenders, 0, first={} if expected else {0: self._cache}):
            for number, replies in self._ask(batch, self._case):
                expected = expected or replies
                self._note(number, replies, expected, self._case)
        self._references = [reply.ids for reply in expected]
        if joining := {number: contender for number, contender in enumerate(contenders) if contender.joins}:
            self._join(joining, expected)

    def _join(self, contenders: dict[int, Contender], expected: list[Reply]) -> None:
        case = self._case
        documents = Retrieved(self._engine, case, self._task.document_starts(case), self._transfer)
        # Each contender holds its documents and their join.
        numbers, size = list(contenders), max(1, _BATCH_BYTES // (2 * self._cache.nbytes))
        for batch in (numbers[at : at + size] for at in range(0, len(numbers), size)):
            for place, joins in enumerate(zip(*(documents.joined(contenders[n]) for n in batch), strict=True)):
                one, (caches, costs) = slice(place, place + 1), zip(*joins, strict=True)
                asked = case._replace(questions=case.questions[one], prompts=case.prompts[one], gold=case.gold[one])
                answered = self._engine.ask(caches, asked, self._new_tokens)
                for number, cost, replies in zip(batch, costs, answered, strict=True):
                    self._spend(number, cost)
                    self._note(number, replies, expected[one], asked)

    def _follow(self, contenders: Sequence[Contender]) -> None:
        """Each question on the context alone, with KL over the uncompressed run's reply."""
        self._references = self._references or self._written(self._cache, self._case)
        case = self._case._replace(gold=self._references)
        expected = self._uncompressed(self._cache, case, self._references)
        for batch in self._batches(contenders, sum(reply.predictions.nbytes for reply in expected), first={}):
            for number, replies in self._ask(batch, case):
                self._note(number, replies, expected, case)

    def _chat(self, contenders: Sequence[Contender]) -> None:
        """Every codec's chat has the uncompressed run's replies in it, or later turns could not be compared."""
        exact, history, turns = self._cache, self._case.context, []
        for number, prompt in enumerate(self._case.prompts):
            if number:
                exact = self._stored_turn(0, contenders[0], exact, history)
            turn = Case(history, self._case.questions[number : number + 1], [prompt], [[]])
            if number == len(self._references):
                self._references += self._written(exact, turn)
            turn = turn._replace(gold=[self._references[number]])
            turns.append((turn, self._uncompressed(exact, turn, turn.gold)))
            history = history + prompt + turn.gold[0]
        growth = exact.nbytes - self._cache.nbytes + max(expected[0].predictions.nbytes for _, expected in turns)
        # An exact codec's first turn is the uncompressed run's, but its later ones still take space.
        for batch in self._batches(contenders, growth, first={}, skip_exact=False):
            for place, (turn, expected) in enumerate(turns):
                for number in batch if place else ():
                    batch[number] = self._stored_turn(number, contenders[number], batch[number], turn.context)
                for number, replies in self._ask(batch, turn):
                    self._note(number, replies, expected, turn)

    def _stored_turn(self, number: int, contender: Contender, held: KVCache, history: list[int]) -> KVCache:
        """As a store does it: what the turn added is encoded, and decoded values are not encoded again."""
        whole = self._engine.extend(held, history)
        if number == 0:
            self._raw_bytes += whole.select(start=held.tokens).nbytes
        restored, cost = contender.round_trip(whole, self._engine.facts.device, self._transfer, since=held.tokens)
        self._spend(number, cost)
        return restored

    def _batches(
        self, contenders: Sequence[Contender], extra_bytes: int, first: dict[int, KVCache], skip_exact: bool = True
    ) -> Iterator[dict[int, KVCache]]:
        """Restored caches by contender. One that is left out has the uncompressed run's answers."""
        batch = first
        for number, contender in enumerate(contenders):
            if (number == 0 and self._earlier) or (contender.joins and not isinstance(self._task, Drift)):
                continue
            restored, cost = contender.round_trip(self._cache, self._engine.facts.device, self._transfer)
            self._spend(number, cost)
            if number == 0 or (skip_exact and not cost.dropped_bytes and _is_identical(restored, self._cache)):
                continue
            if len(batch) * (self._cache.nbytes + extra_bytes) >= _BATCH_BYTES:
                yield batch
                batch = {}
            batch[number] = restored
        if batch:
            yield batch

    def _spend(self, number: int, cost: Cost) -> None:
        before = self._costs.get(number, Cost(0))
        self._costs[number] = Cost(*(old + new for old, new in zip(astuple(before), astuple(cost), strict=True)))

    def _ask(self, batch: dict[int, KVCache], case: Case) -> Iterator[tuple[int, list[Reply]]]:
        return zip(batch, self._engine.ask(list(batch.values()), case, self._new_tokens), strict=True)

    def _written(self, cache: KVCache, case: Case) -> list[list[int]]:
        return [reply.ids for reply in self._engine.ask([cache], case, self._new_tokens)[0]]

    def _uncompressed(self, cache: KVCache, case: Case, written: list[list[int]]) -> list[Reply]:
        """The replies that it wrote before, with the predictions that KL needs, which are too large to keep."""
        (predicted,) = self._engine.ask([cache], case, 0)
        replies = [Reply(ids, reply.predictions) for ids, reply in zip(written, predicted, strict=True)]
        self._note(0, replies, replies, case)
        return replies

    def _note(self, number: int, replies: list[Reply], expected: list[Reply], case: Case) -> None:
        found = zip(replies, expected, case.gold, strict=True)
        self._answers.setdefault(number, []).extend(_compared(self._task, *each) for each in found)


def _is_identical(first: KVCache, second: KVCache) -> bool:
    pairs = zip(first.parts(), second.parts(), strict=True)
    return all(as_integers(ours).equal(as_integers(theirs.to(ours.device))) for ours, theirs in pairs)


def _compared(task: Task, reply: Reply, reference: Reply, gold: list[int]) -> Answer:
    kl = divergences(reference.predictions, reply.predictions).sum().clamp_min(0)
    loss = -reply.predictions[range(len(gold)), gold].sum()
    text = task.read_answer(reply.ids)
    return Answer(
        text=text,
        kl=float(kl.nan_to_num(1e9, 1e9)),  # JSON has no NaN. A cache that broke the model must still lose.
        loss=float(loss.nan_to_num(1e9, 1e9)),
        reply=task.read_reply(reply.ids),
        same=text == task.read_answer(reference.ids),
        first_difference=_first_difference(reply.ids, reference.ids),
    )


def _first_difference(ours: list[int], theirs: list[int]) -> int | None:
    return next((place for place, pair in enumerate(zip_longest(ours, theirs)) if pair[0] != pair[1]), None)
