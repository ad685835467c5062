"""From a finding's hint to the patches that might fix it, the likeliest first."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping

from graphscope._facts.places import Place
from graphscope._fix.edits import cuts, loops, writes
from graphscope._fix.edits.editor import Editor, Patch, apply, changed_lines, comments
from graphscope._fix.measurements import Effect
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import files
from graphscope._source.files import Positioned

Rewrite = Callable[[Editor, Positioned], Iterator[Patch]]

_REWRITES: dict[Mistake, Rewrite] = {
    Mistake.PLAIN_SAMPLE: cuts.rsample,
    Mistake.FIRST_ORDER_GRADIENT: cuts.create_graph,
    Mistake.FUNCTION_CALL: cuts.non_reentrant,
    Mistake.SUMMED_WITH_GRAPH: loops.detach_addend,
    Mistake.STORED_WITH_GRAPH: loops.detach_stored,
    Mistake.NEVER_CLEARED: loops.zero_grad,
    Mistake.NON_LEAF: cuts.parameter_last,
    Mistake.UNREGISTERED: cuts.registered,
}
_EFFECTS: dict[Mistake, Effect] = {
    Mistake.EXPLICIT_CUT: Effect.OPENS_PATH,
    Mistake.FIRST_ORDER_GRADIENT: Effect.OPENS_PATH,
    Mistake.FUNCTION_CALL: Effect.OPENS_PATH,
    Mistake.PLAIN_SAMPLE: Effect.OPENS_SAMPLE,
    Mistake.CARRIED_STATE: Effect.CLOSES_WINDOW,
    Mistake.IN_PLACE_WRITE: Effect.SPARES_SAVED,
    Mistake.NEVER_CLEARED: Effect.CLEARS,
}


def effect_of(hint: FixHint) -> Effect:
    return _EFFECTS.get(hint.mistake, Effect.NONE)


def patches(hint: FixHint) -> Iterator[Patch]:
    seen = []
    for patch in _candidates(hint):
        if patch not in seen and _is_sound(patch):
            seen.append(patch)
            yield patch


def previews(by_finding: Mapping[int, FixHint]) -> dict[int, str]:
    """Each finding's first patch as a short diff. A cut and its re-wrap share one, shown once."""
    shown: dict[int, str] = {}
    for number, hint in by_finding.items():
        patch = next(patches(hint), None)
        diff = "\n".join(_preview(hint.place, *each) for each in _results(patch or []))
        if diff and diff not in shown.values():
            shown[number] = diff
    return shown


def _preview(blamed: Place, file: str, before: str, after: str) -> str:
    name = files.cell_name(file) or os.path.basename(file)
    return changed_lines(before, after, name, blamed.line if file == blamed.file else None)


def _candidates(hint: FixHint) -> Iterator[Patch]:
    match hint:
        case (Mistake.EXPLICIT_CUT, place, (rewrap,), _):
            for cut in _at(place, cuts.unwrap):
                apart = [each for each in _at(rewrap, cuts.unwrap) if not _overlap(each, cut)]
                yield from (cut + each for each in apart or [[]])
        case (Mistake.IN_PLACE_WRITE, place, (save, library), _):
            layer, _, method = library.function.partition(".") if library else ("", "", "")
            if method == "forward":
                yield from _at(place, lambda editor, _: writes.layer_out_of_place(editor, layer))
            yield from _at(place, writes.out_of_place)
            if not ((found := files.find(place)) and writes.is_through_data(found[1])):
                yield from _at(save, writes.cloned_for_the_save)
        case (Mistake.CARRIED_STATE, place, others, _):
            holders = [found for each in others if each and (found := files.find(each))]
            yield from _at(place, lambda editor, node: loops.detach(editor, node, holders))
        case (Mistake.CLIPPED_WHILE_SCALED, place, (step,), _):
            if step and step.file == place.file and (found := files.find(step)):
                yield from _at(place, lambda editor, clip: loops.unscale(editor, clip, found[1]))
        case _:
            yield from _at(hint.place, _REWRITES[hint.mistake])


def _at(place: Place | None, rewrite: Rewrite) -> Iterator[Patch]:
    found = files.find(place) if place else None
    return rewrite(Editor(found[0]), found[1]) if found else iter(())


def _overlap(first: Patch, second: Patch) -> bool:
    return any(
        a.file == b.file and a[1:3] < b[3:5] and b[1:3] < a[3:5] for a in first for b in second
    )


def _results(patch: Patch) -> Iterator[tuple[str, str, str]]:
    """Each touched file, and its text before and after."""
    for source in filter(None, map(files.read, dict.fromkeys(edit.file for edit in patch))):
        after = apply(source.text, (e for e in patch if e.file == source.file))
        yield source.file, source.text, after


def _is_sound(patch: Patch) -> bool:
    """Whether it leaves valid Python, with every comment in it."""
    return all(
        files.parse(after) is not None and comments(before) <= comments(after)
        for _, before, after in _results(patch)
    )
