"""Where in its source's naive text each block is, and what the manual says of the order in which they are read."""

import re
from collections import Counter
from itertools import count, groupby

from tests.generated.reference import NO_LABEL, Row, searchable, split_before

MOST_ROUNDS = 5
"""Of a large source. Each has a spare tail."""


class SourceReading:
    """One source's blocks over a run and the parent that it branched from."""

    def __init__(self, name, case, corpus, batches):
        self._name, self._corpus, self._is_large = name, corpus, case.texts[name].is_large
        steps = case.steps
        self._steps = {number: step for number, step in steps.items() if name in step.weights}
        self._batches = [
            (batch.step, [block.row for block in batch.blocks if block.source == name])
            for batch in batches
            if batch.step in self._steps
        ]

    def check_text(self):
        for step, rows in self._batches:
            for row in rows:
                self._locate(step, row)

    def check_turns(self):
        """Before any token is read for the nth time, all the others have been read n - 1 times, but for a few.

        Those are the spare tail of each round of a stream, and 1% at each rearrangement. A token that can't be told
        from another counts as the turn of any.
        """
        times_read, unlocated, due, selected = Counter(), 0, set(), None
        for step, rows in self._batches:
            earlier, selected = selected, self._selected(step)
            so_far = [each for number, each in self._steps.items() if number <= step and not selected.is_chat]
            if any(each.windows == "random" for each in so_far):
                return  # They have no epochs.
            spare = max((each.block_size for each in so_far if each.packing == "stream"), default=0)
            spare *= MOST_ROUNDS if self._is_large else 1
            if selected is not earlier:  # Text that a branch takes in has missed the epochs and rounds that are over.
                is_in_time = not self._is_large and times_read.total() + unlocated + spare < len(due)
                places = {place for place in selected.places if place[1] or selected.is_chat}
                due = places if earlier is None or is_in_time else due & places
            for row in rows:
                places = self._locate(step, row)
                times_read.update(filter(None, places))
                unlocated += places.count(None)
            epochs_over = max(times_read.values(), default=1) - 1
            missed = sum(max(0, epochs_over - times_read[place]) for place in due) - unlocated
            allowed = epochs_over * spare + self._rearrangements(step) * (len(selected.places) // 100)
            assert missed <= allowed, (
                f"By step {step}, {self._name} has given some of its {len(due)} tokens {epochs_over + 1} times, and "
                f"{missed} turns of others were missed, where {allowed} may be"
            )

    def check_cuts(self):
        """A stream of one round gives exactly the manual's blocks, up to the remnants of its first rearrangement."""
        if self._is_large or not self._batches or self._selected(self._batches[0][0]).is_chat:
            return
        first_step = self._batches[0][0]
        stream, first = self._selected(first_step).stream, self._steps[first_step]
        if (first.packing, first.windows) != ("stream", "shuffled"):
            return
        size, blocks = first.block_size, (len(stream) - 1) // first.block_size
        spare = (len(stream) - 1) % size
        epochs = ([epoch % 2 * spare + size * number for number in range(blocks)] for epoch in count())
        offsets = left = None
        for rearrangements, batches in groupby(self._batches, lambda batch: self._rearrangements(batch[0])):
            batches = list(batches)
            step = self._steps[batches[0][0]]
            if rearrangements:
                is_stream = step.packing == "stream" and self._selected(batches[0][0]).stream == stream
                if rearrangements > 1 or not is_stream:
                    return
                read = {at + each for at in set(offsets or ()) - set(left or ()) for each in range(size)}
                size, left = step.block_size, None
                epochs = iter([_whole_blocks_outside(read, len(stream) - 1, size)])
            for number, rows in batches:
                rows = list(rows)
                while rows:  # Within a step, the order of the blocks depends on the processes.
                    if not left:
                        if (offsets := next(epochs, None)) is None:
                            return
                        left = list(offsets)
                    wanted = min(len(rows), len(left))
                    for at in list(left):
                        if (row := Row.of(stream[at : at + size + 1])) in rows:
                            rows.remove(row)
                            left.remove(at)
                            wanted -= 1
                    assert not wanted, f"In step {number}, {self._name} gave {self._corpus.show(rows[0])} out of turn"

    def _selected(self, step):
        return self._corpus.selected(self._name, step)

    def _rearrangements(self, step):
        """How often what is unread has been cut anew by that step."""
        cuttings = [
            (each.block_size, each.packing, each.seed, self._selected(number).documents.keys())
            for number, each in self._steps.items()
            if number <= step
        ]
        return len(list(groupby(cuttings))) - 1

    def _locate(self, step, row):
        """The place of each of a row's tokens of text, or None where several places have such a part."""
        corpus, selected, settings = self._corpus, self._selected(step), self._steps[step]
        if selected.is_chat:
            numbers = corpus.conversations_in(row, selected)
            return [(number, at) for number in numbers for at in range(len(selected.documents[number].inputs))]
        is_packed, is_rearranged = settings.packing == "documents", self._rearrangements(step) > 0
        if is_rearranged and not is_packed:
            row = _without_padding(row)
        for at, (label, following) in enumerate(zip(row.labels, [*row.inputs[1:], None], strict=True)):
            if label == NO_LABEL:
                is_between_documents = following in (corpus.start, None)
                may_be = is_rearranged or (is_packed and row.inputs[at] == corpus.start)
                assert is_between_documents and may_be, f"A token of text has no label in {corpus.show(row)}"
            else:
                assert following in (label, None), f"The labels aren't the next tokens in {corpus.show(row)}"

        is_in_order = not (is_packed or self._is_large)
        unlabelled = [at + 1 for at, label in enumerate(row.labels) if label == NO_LABEL]
        stream, places = searchable([*selected.stream, corpus.start]), []  # The last document's end is predicted too.
        for part in split_before(row, unlabelled) if is_in_order else corpus.documents_in(row):
            if is_packed and not is_rearranged and part.inputs != [corpus.start]:
                self._check_is_whole_or_long(part, selected, settings.block_size)
            tokens = part.inputs
            if is_rearranged and tokens[0] == corpus.start:  # What is left of a document begins as one does.
                tokens = tokens[1:]
            if not set(tokens) - {corpus.start}:
                continue
            wanted = searchable(tokens if part.labels[-1] == NO_LABEL else [*tokens, part.labels[-1]])
            assert wanted in stream, f"Step {step} read {corpus.show(part)}, which {self._name} doesn't train on"
            at, is_unique = stream.find(wanted), stream.find(wanted) == stream.rfind(wanted)
            found = zip(tokens, selected.places[at:], strict=False)
            places += [place if is_unique else None for token, place in found if token != corpus.start]
        return places

    def _check_is_whole_or_long(self, part, selected, block_size):
        start = self._corpus.start
        long = [searchable(each) for each in selected.documents.values() if len(each) > block_size]
        is_whole = part.inputs[0] == part.labels[-1] == start
        is_long = any(searchable(part.inputs) in document for document in long)
        assert is_whole or is_long, f"A document that fits a block is cut: {self._corpus.show(part)}"


class RearrangedReading:
    """The same for a source that has `fim`. Only its text is checked, since the markers push tokens off its blocks."""

    _PARTS = re.compile(r"<\|fim_prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_middle\|>(.*)")

    def __init__(self, name, corpus, batches):
        self._corpus = corpus
        self._blocks = [block for batch in batches for block in batch.blocks if block.source == name]

    def check_text(self):
        decode = self._corpus.tokenizer.decode
        for step, name, row in self._blocks:
            stream = decode(self._corpus.selected(name, step).stream)
            last = [] if row.labels[-1] == NO_LABEL else row.labels[-1:]
            *ended, unended = decode([token for token in row.inputs + last if token]).split("<|endoftext|>")
            assert "<|fim_" not in unended, f"Step {step} has a middle without an end: {self._corpus.show(row)}"
            for text in (*ended, unended):
                parts = self._PARTS.fullmatch(text)
                restored = parts[1] + parts[3] + parts[2] if parts else text
                assert restored in stream, f"Step {step} read {text!r}, which {name} doesn't train on"

    def check_turns(self):
        pass

    def check_cuts(self):
        pass


def _without_padding(row):
    """The last block of remnants is filled up with the token 0, which no source has."""
    length = row.inputs.index(0) if 0 in row.inputs else len(row.inputs)
    assert set(row.inputs[length:]) <= {0} and set(row.labels[length:]) <= {NO_LABEL}, f"Padding has labels: {row}"
    return Row(row.inputs[:length], row.labels[:length])


def _whole_blocks_outside(read, length, block_size):
    """The offsets of the blocks that the unread stretches fill."""
    stretches = [list(places) for is_read, places in groupby(range(length), read.__contains__) if not is_read]
    return [at for places in stretches for at in places[: len(places) // block_size * block_size : block_size]]
