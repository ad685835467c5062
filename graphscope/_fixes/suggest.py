"""From a finding's lead to the patches that might mend it, the likeliest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from graphscope._facts.places import Place
from graphscope._fixes import cuts, definitions, edits, loops, writes
from graphscope._fixes.edits import Editor, Patch
from graphscope._report import leads
from graphscope._report.leads import Lead
from graphscope._source import files
from graphscope._source.files import Positioned

Rewrite = Callable[[Editor, Positioned], Iterator[Patch]]

_REWRITES: dict[type[Lead], Rewrite] = {
    leads.PlainSample: cuts.rsample,
    leads.FirstOrderGradient: cuts.create_graph,
    leads.FunctionCall: cuts.non_reentrant,
    leads.CarriedState: loops.detach_state,
    leads.SummedWithGraph: loops.detach_addend,
    leads.StoredWithGraph: loops.detach_stored,
    leads.NeverCleared: loops.zero_grad,
    leads.NonLeaf: definitions.parameter_last,
    leads.Unregistered: definitions.registered,
}


def patches(lead: Lead) -> Iterator[Patch]:
    for patch in _candidates(lead):
        if _parses(patch):
            yield patch


def previews(by_finding: Mapping[int, Lead]) -> dict[int, str]:
    """Each finding's first patch as a short diff. A cut and its re-wrap share one, shown once."""
    shown: dict[int, str] = {}
    for number, lead in by_finding.items():
        patch = next(patches(lead), None)
        diff = "\n".join(edits.changed_lines(*pair) for pair in _results(patch)) if patch else ""
        if diff and diff not in shown.values():
            shown[number] = diff
    return shown


def _candidates(lead: Lead) -> Iterator[Patch]:
    match lead:
        case leads.ExplicitCut(place, rewrap):
            for cut in _at(place, cuts.unwrap):
                apart = [each for each in _at(rewrap, cuts.unwrap) if not _overlap(each, cut)]
                yield from (cut + each for each in apart or [[]])
        case leads.InPlaceWrite(place, save, library):
            layer, _, method = library.function.partition(".") if library else ("", "", "")
            if method == "forward":
                yield from _at(place, lambda editor, _: writes.layer_out_of_place(editor, layer))
            yield from _at(place, writes.out_of_place)
            yield from _at(save, writes.cloned_for_the_save)
        case leads.ClippedWhileScaled(place, step):
            if step.file == place.file and (found := files.find(step)):
                yield from _at(place, lambda editor, clip: loops.unscale(editor, clip, found[1]))
        case _:
            yield from _at(lead.place, _REWRITES[type(lead)])


def _at(place: Place | None, rewrite: Rewrite) -> Iterator[Patch]:
    found = files.find(place) if place else None
    return rewrite(Editor(found[0]), found[1]) if found else iter(())


def _overlap(first: Patch, second: Patch) -> bool:
    return any(
        a.file == b.file and a[1:3] < b[3:5] and b[1:3] < a[3:5] for a in first for b in second
    )


def _results(patch: Patch) -> Iterator[tuple[str, str]]:
    """Each touched file's text, before and after."""
    for source in filter(None, map(files.read, dict.fromkeys(edit.file for edit in patch))):
        yield source.text, edits.apply(source.text, (e for e in patch if e.file == source.file))


def _parses(patch: Patch) -> bool:
    return all(files.parse(after) is not None for _, after in _results(patch))
